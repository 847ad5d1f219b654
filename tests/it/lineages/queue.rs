//! Writers that wait for the lease are served in the order they came.

use super::*;

fn tickets(datastore: &Backend) -> usize {
    datastore.at("_control/writer").keys().iter().filter(|key| key.starts_with("queue.")).count()
}

/// Starts a writer, and returns once it has a ticket.
fn line_up(command: Cmd, datastore: &Backend) -> Daemon {
    let (before, writer) = (tickets(datastore), command.spawn());
    wait_until("a ticket", || tickets(datastore) > before);
    writer
}

fn release(mut turn: Daemon) {
    turn.close_stdin();
    turn.wait().assert_ok();
}

on_every_backend!(writers_are_served_in_the_order_they_came);
fn writers_are_served_in_the_order_they_came(kind: Kind) {
    let sb = Sandbox::new();
    let datastore = sb.backend(kind);
    add(&sb, "a", &datastore, "0").ok();
    let holder = hold(sb.on_copy("write", db("a"), &datastore));
    // Two of them share a copy, and one shares the holder's.
    let waiters = [("b", "1"), ("c", "2"), ("a", "3"), ("b", "4"), ("d", "5")]
        .map(|(checkout, word)| line_up(add(&sb, checkout, &datastore, word), &datastore));
    let status = operate(&sb, "status --json", &datastore).ok().json();
    assert_eq!(status["datastore"]["waiting"], 5);
    release(holder);
    add(&sb, "a", &datastore, "6").ok();
    for mut waiter in waiters {
        waiter.wait().assert_ok();
    }
    assert_eq!((words(&sb, "e", &datastore), tickets(&datastore)), ("0 1 2 3 4 5 6".into(), 0));
}

#[test]
fn a_writer_that_comes_straight_back_goes_behind_one_that_is_slow_to_look() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "0").ok();
    let holder = hold(sb.on_copy("write", db("a"), &datastore));
    let mut slow = line_up(add(&sb, "b", &datastore, "1"), &datastore);
    slow.signal(Signal::SIGSTOP);
    release(holder);
    let mut again = line_up(add(&sb, "a", &datastore, "2"), &datastore);
    again.signal(Signal::SIGSTOP);
    for writer in [&mut slow, &mut again] {
        writer.signal(Signal::SIGCONT);
        writer.wait().assert_ok();
    }
    assert_eq!(words(&sb, "c", &datastore), "0 1 2");
}

#[test]
fn dead_and_frozen_waiters_are_passed_over_and_the_frozen_one_keeps_its_place() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "0").ok();
    let holder = hold(sb.on_copy("write", db("a"), &datastore));
    line_up(add(&sb, "b", &datastore, "dead"), &datastore).kill();
    let mut frozen = line_up(add(&sb, "c", &datastore, "1"), &datastore);
    frozen.signal(Signal::SIGSTOP);
    let next = line_up(sb.on_copy("write", db("d"), &datastore).arg("--stdio"), &datastore);
    release(holder);
    wait_until("the live waiter's turn", || next.stdout().contains("ready"));
    wait_until("an empty queue", || tickets(&datastore) == 0);

    let mut later = line_up(add(&sb, "a", &datastore, "2"), &datastore);
    frozen.signal(Signal::SIGCONT);
    wait_until("the ticket to be put back", || tickets(&datastore) == 2);
    release(next);
    frozen.wait().assert_ok();
    later.wait().assert_ok();
    assert_eq!(words(&sb, "e", &datastore), "0 1 2");
}

#[test]
fn a_writer_that_gives_up_takes_its_ticket_along() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    let _holder = hold(sb.on_copy("write", db("a"), &datastore));
    add(&sb, "b", &datastore, "no").env("SWAMP_LOCK_TIMEOUT_MS", "200").run().assert_code(75);
    assert_eq!(tickets(&datastore), 0);
    line_up(add(&sb, "b", &datastore, "no"), &datastore).stop().assert_code(143);
    assert_eq!(tickets(&datastore), 0);
}

#[test]
fn a_ticket_holds_nobody_up_who_will_not_wait_or_once_it_has_expired() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    add(&sb, "a", &via, "0").ok();
    datastore.put("_control/writer/queue.000001.1000.00000001", "{}");
    add(&sb, "b", &via, "1").ok();
    assert_eq!(tickets(&datastore), 0);
    datastore.put("_control/writer/queue.000001.99999999999999.00000001", "{}");
    add(&sb, "a", &via, "2").env("SWAMP_LOCK_TIMEOUT_MS", "0").ok();

    let is_ticket = |request: &Request| request.is_upload() && request.target.contains("queue.");
    assert_eq!((proxy.traffic().count(is_ticket), words(&sb, "c", &via)), (0, "0 1 2".into()));
}
