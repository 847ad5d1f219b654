use super::*;
use base::Code;

impl World {
    async fn verdict_against(&self, live: &Path) -> Verdict {
        let check =
            Check { live: Some(live.into()), wait: Duration::ZERO, ..Check::new(self.dir.path()) };
        verify(&self.history.replica, check, &self.clock).await
    }
}

fn redefine_index(columns: &str) -> String {
    format!(
        "PRAGMA writable_schema = on;
         UPDATE sqlite_schema SET sql = 'CREATE INDEX i ON t ({columns})' WHERE name = 'i'"
    )
}

#[tokio::test]
async fn a_schema_that_needs_the_application_is_judged_by_the_other_checks() {
    for columns in ["v COLLATE custom", "custom(v)"] {
        let mut world = World::new(10).await;
        world.commit(&format!("CREATE INDEX i ON t (v); {}", redefine_index(columns))).await;
        let source = world.path("source.db");
        let verdict = world.verdict_against(&source).await;
        let Verdict::Sound(report) = verdict else { panic!("{columns}: {verdict:?}") };
        assert!(report.digest_checked && report.compared && !report.integrity_checked);

        world.app.execute_batch("PRAGMA user_version = 1").unwrap();
        assert!(matches!(world.verdict_against(&source).await, Verdict::Differs(_)));
    }
}

#[tokio::test]
async fn damage_in_the_live_database_is_not_blamed_on_the_replica() {
    let mut world = World::new(10).await;
    world.commit("CREATE INDEX i ON t (v)").await;
    std::fs::write(world.copy(), world.latest()).unwrap();
    let source = world.path("source.db");
    let blames_database = |verdict| matches!(verdict, Verdict::Unchecked(error) if error.has_code(Code::DatabaseDamaged));

    // Before the replica has the damage, and after.
    world.app.execute_batch(&redefine_index("id + 1")).unwrap();
    assert!(blames_database(world.verdict_against(&source).await));
    world.commit("").await;
    assert!(blames_database(world.verdict_against(&source).await));

    assert!(matches!(world.verdict_against(&world.copy()).await, Verdict::Broken(_)));
}
