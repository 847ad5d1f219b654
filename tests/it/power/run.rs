//! One boot of the machine: its commands, and what they have promised so far.
//!
//! A database's state is the string of its commits, such as "abc". Each rewrites several pages.

use testkit::power::{Disk, Machine, Moment};

use crate::support::*;

/// There is no database, or one with no tables.
pub const NOTHING: &str = "";

/// The states that may be found after a cut, oldest first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Promise(pub Vec<&'static str>);

impl Default for Promise {
    fn default() -> Self {
        Self(vec![NOTHING])
    }
}

pub struct Cut {
    pub moment: Moment,
    pub promise: Promise,
    /// Otherwise a promise has just been made.
    pub is_at_sync: bool,
    pub failed_sync: Option<String>,
}

pub struct Run<'a> {
    pub machine: Machine<'a>,
    pub promise: Promise,
    /// A sync failed before the cut.
    pub has_lost_writes: bool,
    cuts: Vec<Cut>,
    has_excused: bool,
}

/// One transaction, which also makes the tables if it is the first.
pub fn commit(name: char) -> String {
    format!(
        "BEGIN IMMEDIATE;
         CREATE TABLE IF NOT EXISTS log(name, ballast);
         CREATE TABLE IF NOT EXISTS cells(id INTEGER PRIMARY KEY, name, ballast);
         INSERT INTO log VALUES ('{name}', randomblob(1500));
         REPLACE INTO cells SELECT column1, '{name}', randomblob(3000) FROM (VALUES (1), (2), (3));
         COMMIT;"
    )
}

/// Prints what [`parse_state`] reads.
pub const READ: &str = "PRAGMA integrity_check; SELECT group_concat(name, '') FROM log;
    SELECT group_concat(name, '') FROM cells";

/// The state of a database that is sound, and has the whole of its last commit.
#[track_caller]
pub fn parse_state(read: &Output) -> String {
    match read.stdout.lines().collect::<Vec<_>>()[..] {
        ["ok"] if read.stderr.contains("no such table: log") => NOTHING.into(),
        ["ok", log, cells] if cells == log[log.len() - 1..].repeat(3) => log.into(),
        _ => panic!("not the state after any commit: {read}"),
    }
}

impl<'a> Run<'a> {
    pub fn boot(sandbox: &'a Sandbox, disk: Disk, promise: Promise) -> Self {
        let machine = Machine::boot(sandbox, disk);
        Self { machine, promise, has_lost_writes: false, cuts: Vec::new(), has_excused: false }
    }

    /// Comes before the step that leads to the state.
    pub fn may_become(&mut self, state: &'static str) {
        self.collect_cuts();
        self.promise.0.push(state);
    }

    /// The last state has been acknowledged, so no earlier one may come back.
    pub fn is_promised(&mut self) {
        self.collect_cuts();
        self.promise.0.drain(..self.promise.0.len() - 1);
        self.cut_now();
    }

    fn cut_now(&mut self) {
        let failed_sync = self.machine.failed_sync();
        let moment = Moment { what: "a promise".into(), disk: self.machine.disk() };
        self.cuts.push(Cut {
            moment,
            promise: self.promise.clone(),
            is_at_sync: false,
            failed_sync,
        });
    }

    pub fn into_cuts(mut self) -> Vec<Cut> {
        self.collect_cuts();
        self.cut_now();
        self.cuts
    }

    fn collect_cuts(&mut self) {
        let cut = |moment| Cut {
            moment,
            promise: self.promise.clone(),
            is_at_sync: true,
            failed_sync: None,
        };
        self.cuts.extend(self.machine.take_moments().into_iter().map(cut));
    }

    #[track_caller]
    pub fn assert_promised(&self, state: &str) {
        assert!(self.promise.0.contains(&state), "{state:?} is not among {:?}", self.promise);
    }

    /// Whether a step that has failed may be tried again: once, if a sync was made to fail.
    pub fn excuses(&mut self) -> bool {
        self.machine.failed_sync().is_some() && !std::mem::replace(&mut self.has_excused, true)
    }

    /// A word with `@` has the path of the disk there.
    pub fn words(&self, line: &str) -> Vec<String> {
        line.split(' ').map(|word| word.replace('@', &self.machine.path(""))).collect()
    }

    pub fn sidecar(&self, line: &str) -> Cmd {
        self.machine.command(peers::product()).args(self.words(line))
    }

    #[track_caller]
    pub fn succeed(&mut self, line: &str) {
        let output = self.sidecar(line).run();
        if !output.status.success() {
            assert!(self.excuses(), "{output}");
            self.sidecar(line).ok();
        }
    }

    /// Stands in for waiting until the lease of the last boot has run out, if there is one.
    pub fn expire_lease(&self, folder: &str) {
        self.sidecar(&format!("lease release --replica file://@{folder}")).run();
    }

    /// Runs in the root of the disk.
    #[track_caller]
    pub fn shell(&self, script: &str) {
        let script = format!("cd $0; {script}");
        self.machine.command("sh").args(["-ec", &script, &self.machine.path("")]).ok();
    }

    fn sqlite(&self, db: &str) -> Cmd {
        self.machine.command("sqlite3").args(["-cmd", ".timeout 120000", &self.machine.path(db)])
    }

    /// Commits from a connection that then closes.
    #[track_caller]
    pub fn write(&self, db: &str, names: &str) {
        let commits: String = names.chars().map(commit).collect();
        self.sqlite(db).arg(format!("PRAGMA journal_mode = WAL; {commits}")).ok();
    }

    /// A connection that stays open, and syncs no commit.
    pub fn open(&self, db: &str) -> Application {
        let mut application = Application(self.sqlite(db).arg("-bail").spawn());
        application.execute("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;");
        application
    }

    pub fn size(&self, file: &str) -> usize {
        self.machine.disk().files().get(std::path::Path::new(file)).map_or(0, |it| it.len())
    }

    #[track_caller]
    pub fn state(&self, db: &str) -> String {
        if self.size(db) == 0 {
            NOTHING.into()
        } else {
            parse_state(&self.sqlite(db).arg(READ).run())
        }
    }

    /// The newest state of the replica in the folder `replica`.
    #[track_caller]
    pub fn restored(&self) -> String {
        let output = format!("restored-{}.db", fastrand::u64(..));
        self.sidecar(&format!("restore -if-replica-exists -o @{output} file://@replica")).ok();
        self.state(&output)
    }

    /// The states of the kept copies.
    pub fn kept(&self) -> Vec<String> {
        let disk = self.machine.disk();
        let paths = disk.files().into_keys().filter(|it| engine::restore::is_kept_copy(it));
        paths.map(|path| self.state(&path.to_string_lossy())).collect()
    }
}

pub struct Application(Daemon);

impl Application {
    pub fn execute(&mut self, sql: &str) {
        self.0.send_line(&format!("{sql} SELECT 'done';"));
        while self.0.next_line() != "done" {}
    }
}
