//! Instances of `replicate -lease` on one replica, whose applications record what they were told.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use rusqlite::types::Value;

use crate::command::text;
use crate::sqlite::query;
use crate::{
    Backend, Cmd, Control, Daemon, Kind, Proxy, Sandbox, Signal, Tool, wait_for, wait_until,
};

/// In the log of an instance each time that it has become a standby with its databases current.
pub const STANDING_BY: &str = "standing by, ready to take over";

pub struct Cluster {
    /// Reached with no proxy.
    pub replica: Backend,
    /// YAML for the top level of each instance's config.
    pub settings: String,
    /// Seconds between an application's commits. With none, it makes one and idles.
    pub pace: f64,
    pub sandbox: Sandbox,
}

/// One machine, with a disk and a link of its own.
pub struct Instance {
    pub name: String,
    pub db: PathBuf,
    pub config: PathBuf,
    pub control: Control,
    pub daemon: Daemon,
    /// `None` for a folder.
    pub proxy: Option<Proxy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Terminate,
    Kill,
    /// Of the holder only, and not of its application.
    Freeze,
    Cut,
}

impl Failure {
    pub const ALL: [Self; 4] = [Self::Terminate, Self::Kill, Self::Freeze, Self::Cut];
}

/// A line of the journal that all applications share.
#[derive(Clone, Debug)]
pub struct Told {
    /// Otherwise it is only committed.
    pub is_acknowledged: bool,
    /// Seconds since 1970.
    pub at: f64,
    pub instance: String,
    pub pid: u32,
    /// The row.
    pub token: String,
}

impl Cluster {
    pub fn new(kind: Kind, settings: &str) -> Self {
        let sandbox = Sandbox::new();
        sandbox.write_file("application.py", include_str!("application.py"));
        Self { replica: sandbox.backend(kind), settings: settings.into(), pace: 0.1, sandbox }
    }

    pub fn db(&self, name: &str) -> PathBuf {
        self.sandbox.path(format!("{name}/app.db"))
    }

    /// Starts `replicate` with `flags`, on a config that has `lease: true`.
    pub fn start(&self, name: &str, flags: &[&str]) -> Instance {
        let (proxy, replica) = match self.replica.kind {
            Kind::Folder => (None, self.replica.clone()),
            _ => {
                let (proxy, through) = self.replica.proxied();
                (Some(proxy), through)
            }
        };
        let (db, control) =
            (self.db(name), Control::new(self.sandbox.path(format!("{name}.sock"))));
        let (socket, pace, url) = (&control.path, self.pace, replica.url());
        let config = format!(
            "lease: true\nsocket: {{enabled: true, path: {socket:?}}}\n\
             exec: python3 -IS application.py {name} journal {socket:?} {pace} {db:?}\n\
             dbs: [{{path: {db:?}, replica: {{url: {url:?}}}}}]\n{}\n",
            self.settings
        );
        let config = self.sandbox.write_file(format!("{name}.yml"), config);
        let daemon = self.command(&config).args(flags).spawn();
        Instance { name: name.into(), db, config, control, daemon, proxy }
    }

    fn command(&self, config: &Path) -> Cmd {
        self.sandbox.sidecar(["replicate", "-config"]).arg(config)
    }

    /// The same, and waits until its application has had an acknowledgement.
    #[track_caller]
    pub fn holder(&self, name: &str, flags: &[&str]) -> Instance {
        let (since, instance) = (self.journal().len(), self.start(name, flags));
        self.acknowledged(since, |it| it == name);
        instance
    }

    /// The same, and waits until it is current.
    #[track_caller]
    pub fn standby(&self, name: &str) -> Instance {
        let instance = self.start(name, &[]);
        instance.daemon.wait_for_log(STANDING_BY);
        instance
    }

    pub fn journal(&self) -> Vec<Told> {
        let parse = |line: &str| {
            let [event, at, token] =
                line.strip_suffix('\n')?.splitn(3, ' ').collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let mut words = token.split(' ');
            Some(Told {
                is_acknowledged: event == "acknowledged",
                at: at.parse().ok()?,
                instance: words.next()?.into(),
                pid: words.next()?.parse().ok()?,
                token: token.into(),
            })
        };
        text(&self.sandbox.path("journal")).split_inclusive('\n').map_while(parse).collect()
    }

    /// Waits for an acknowledgement by such an instance, after the first `since` lines of the journal.
    #[track_caller]
    pub fn acknowledged(&self, since: usize, by: impl Fn(&str) -> bool) -> Told {
        wait_for("an acknowledgement", || {
            self.journal().into_iter().skip(since).find(|it| it.is_acknowledged && by(&it.instance))
        })
    }

    /// Strikes the instance that acknowledged last, waits until another does, and brings the first
    /// back. Returns when it was struck, and the length of the journal before that.
    #[track_caller]
    pub fn fail_over(&self, instances: &mut [Instance], failure: Failure) -> (f64, usize) {
        let last = self.acknowledged(self.journal().len(), |_| true);
        let victim = instances.iter_mut().find(|it| it.name == last.instance).expect("an instance");
        let (before, now) = (self.journal().len(), std::time::UNIX_EPOCH.elapsed());
        let logged = victim.daemon.log().len();
        match failure {
            Failure::Terminate => victim.daemon.signal(Signal::SIGTERM),
            Failure::Kill => victim.daemon.kill(),
            Failure::Freeze => victim.daemon.signal(Signal::SIGSTOP),
            Failure::Cut => victim.proxy.as_ref().expect("a link").down(),
        }
        self.acknowledged(before, |name| name != victim.name);
        wait_until("the old application to end", || !crate::is_running(last.pid));
        match failure {
            Failure::Freeze => victim.daemon.signal(Signal::SIGCONT),
            Failure::Cut => victim.proxy.as_ref().expect("a link").up(),
            Failure::Terminate | Failure::Kill => {
                victim.daemon.wait();
                victim.daemon = self.command(&victim.config).spawn();
                victim.daemon.wait_for_log(STANDING_BY);
            }
        }
        if matches!(failure, Failure::Freeze | Failure::Cut) {
            wait_until("it to stand by again", || {
                assert!(victim.daemon.is_running(), "it has exited");
                let log = victim.daemon.log();
                log.rfind(STANDING_BY) > log[..logged].rfind("this instance has the lease")
            });
        }
        (now.expect("a clock that is set").as_secs_f64(), before)
    }

    /// How often an application committed again after another had.
    pub fn overlaps(&self) -> usize {
        let commits = self.journal().into_iter().filter(|it| !it.is_acknowledged);
        let mut runs: Vec<_> =
            commits.map(|it| it.token.rsplit_once(' ').map(|it| it.0.to_owned())).collect();
        runs.dedup();
        runs.len() - runs.iter().collect::<BTreeSet<_>>().len()
    }

    /// A restore has every acknowledged row. Returns those that are only committed, and that it lacks.
    #[track_caller]
    pub fn check_restore(&self, tool: Tool) -> BTreeSet<String> {
        let journal = self.journal();
        let restored = self.sandbox.restore(tool, &self.replica, &[]);
        assert_eq!(query(&restored, "PRAGMA integrity_check"), [[Value::Text("ok".into())]]);
        let rows = tokens(&restored);
        fs::remove_file(restored).expect("the restored file");
        let lacking: Vec<_> = journal.into_iter().filter(|it| !rows.contains(&it.token)).collect();
        assert!(!lacking.iter().any(|it| it.is_acknowledged), "lost by {tool:?}: {lacking:#?}");
        lacking.into_iter().map(|it| it.token).collect()
    }

    /// Ends all instances. Both programs then restore every acknowledged row, and any other is on
    /// the disk where it was committed. Returns how many those are.
    #[track_caller]
    pub fn finish(&self, instances: &mut [Instance]) -> usize {
        for Instance { daemon, .. } in &mut *instances {
            if daemon.is_running() {
                daemon.signal(Signal::SIGTERM);
            }
        }
        instances.iter_mut().for_each(|it| drop(it.daemon.wait()));
        let mut lacking = self.check_restore(Tool::Ours);
        assert_eq!(self.check_restore(Tool::Litestream), lacking);
        let count = lacking.len();
        for instance in instances {
            for file in instance.kept_copies().into_iter().chain([instance.db.clone()]) {
                lacking = &lacking - &tokens(&file);
            }
        }
        assert!(lacking.is_empty(), "these commits are nowhere: {lacking:#?}");
        count
    }
}

impl Instance {
    pub fn kept_copies(&self) -> Vec<PathBuf> {
        let files =
            fs::read_dir(self.db.parent().expect("a folder")).expect("the instance's folder");
        let is_kept = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with("app.db.kept-") && !name.ends_with("-wal") && !name.ends_with("-shm")
        };
        files.flatten().map(|file| file.path()).filter(is_kept).collect()
    }
}

/// The rows that applications have put in a database.
pub fn tokens(db: &Path) -> BTreeSet<String> {
    if !db.exists() || query(db, "SELECT 1 FROM sqlite_schema WHERE name = 'told'").is_empty() {
        return BTreeSet::new();
    }
    let text =
        |mut row: Vec<Value>| if let Value::Text(text) = row.remove(0) { Some(text) } else { None };
    query(db, "SELECT token FROM told").into_iter().filter_map(text).collect()
}
