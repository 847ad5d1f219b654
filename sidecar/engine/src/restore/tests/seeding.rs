use replica::Level;
use store::Call;

use super::*;

impl World {
    fn child(&self, name: impl std::fmt::Display) -> Replica {
        Replica::new(self.history.replica.store.clone(), format!("{name}/"))
    }

    async fn seed(&self, child: &Replica) -> Result<Seeding> {
        let (at, state_dir) = (txid(self.files.len() as u64), StateDir::beside(&self.copy()));
        seed(&self.history.replica, at, child, &state_dir, async { Ok(()) }, &self.clock).await
    }

    /// Seeds a child, deletes the parent, and goes on in the child.
    async fn change_lineage(&mut self) {
        let child = self.child(self.files.len());
        let seeding = self.seed(&child).await.unwrap();
        let next = txid(self.files.len() as u64 + 1);
        assert!(matches!(seeding, Seeding::Seeded { txid, .. } if txid == next), "{seeding:?}");
        let parent = std::mem::replace(&mut self.history.replica, child);
        let old: Vec<_> = parent.list().await.unwrap().iter().map(|file| file.id).collect();
        parent.delete(&old).await.unwrap();
        self.files.push(*self.history.replica.list().await.unwrap().last(Level::ZERO).unwrap());
        self.history.states.push(self.latest().to_vec());
    }
}

#[tokio::test]
async fn a_lineage_outlives_its_parents_and_a_reader_keeps_catching_up() {
    let mut world = World::new(700).await;
    world.restore().await;
    for turn in 1..=80 {
        world.steps(1).await;
        world.change_lineage().await;
        let catalog = world.history.replica.list().await.unwrap();
        assert!(catalog.len() <= 24, "{} files after {turn} turns", catalog.len());
        let settled: Vec<_> = catalog.files(Level::new(3).unwrap()).collect();
        assert!(settled.windows(2).all(|pair| pair[0].id.max.next() == pair[1].id.min));
        if turn % 5 == 0 {
            let (_, fetched) = world.restore().await;
            assert!(fetched < 130_000, "{fetched} bytes after {turn} turns");
            world.assert_current();
        }
    }
    std::fs::remove_file(world.copy()).unwrap();
    world.restore().await;
    world.assert_current();
}

#[tokio::test]
async fn a_copy_just_behind_a_new_snapshot_still_catches_up_in_the_child() {
    let mut world = World::new(500).await;
    world.steps(1).await;
    world.restore().await;
    world.steps(2).await;
    world.history.compact(9, 1, 4).await;
    world.change_lineage().await;
    assert!(world.restore().await.1 < 20_000);
    world.assert_current();
}

#[tokio::test]
async fn the_saved_table_is_tied_to_the_child() {
    let mut world = World::new(50).await;
    world.steps(2).await;
    world.restore().await;
    world.change_lineage().await;
    let saved = StateDir::beside(&world.copy()).saved_table().unwrap();
    let header = world.history.replica.header(world.files[3].id).await.unwrap().unwrap();
    assert_eq!((saved.txid, Some(saved.table.digest())), (txid(4), header.digest));
}

#[tokio::test(start_paused = true)]
async fn a_failed_copy_leaves_only_the_file_that_an_image_must_go_above() {
    let mut world = World::new(50).await;
    world.steps(3).await;
    let failing = |name: &str, fault: Fault| {
        let choose = move |call: &Call| (call.operation == Operation::Copy).then(|| fault.clone());
        Replica::new(faulty(world.history.replica.store.clone(), choose), name)
    };

    let child = failing("refused/", Fault::Before(base::Error::not_found("collected")));
    assert!(matches!(world.seed(&child).await, Ok(Seeding::Declined(_))));
    let left = child.list().await.unwrap();
    assert_eq!((left.len(), left.newest()), (1, Some(txid(5))));

    let child = failing("late/", Fault::Late(Duration::from_secs(5)));
    assert!(matches!(world.seed(&child).await, Ok(Seeding::Declined(_))));
    let newest = child.list().await.unwrap().newest();
    tokio::time::sleep(Duration::from_secs(6)).await;
    let landed = child.list().await.unwrap();
    assert_eq!((landed.len(), landed.newest()), (2, newest));
}

#[tokio::test]
async fn damage_that_a_restore_went_around_is_not_handed_on() {
    let mut world = World::new(50).await;
    world.steps(2).await;
    world.history.damage(world.history.compact(9, 1, 2).await).await;
    world.restore().await;
    world.assert_current();
    assert!(matches!(world.seed(&world.child("child")).await, Ok(Seeding::Declined(_))));
}
