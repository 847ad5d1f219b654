//! The commands that check a datastore do not wait for one answer after another.

use super::*;

#[test]
fn verify_lists_the_replica_once_and_reads_small_chunks_together() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    let puts = "for n in $(seq 12); do printf %09000d $n | \"$0\" data put x; done";
    let write = sb.on_copy("write", db("a"), &datastore).args(["--", "sh", "-c", puts]);
    write.arg(Tool::Ours.path()).ok();

    let held = proxy.rule(When::download().path("_blobs/"), Fault::HoldBefore);
    let mut verify = operate(&sb, "verify", &via).spawn();
    wait_until("a request for each chunk", || held.hits() >= 12);
    drop(held);
    verify.wait().assert_ok().assert_says("12 right");
    let traffic = proxy.traffic();
    let listings = traffic.count(|it| it.is_list() && it.target.contains("_litestream/"));
    let chunks = traffic.count(|it| it.is_download() && it.target.contains("_blobs/"));
    assert_eq!((listings, chunks), (1, 12));
}
