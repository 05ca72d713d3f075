//! How far a run is behind its inputs. `tests/connectors` has the tests for topics and databases.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::support::spy::{Mishap, Spy};
use crate::support::*;

#[test]
fn a_restarted_copy_is_behind_by_the_versions_that_it_missed_and_by_their_age() {
    let (table, store) = (Table::new(), Spy::new());
    run(&table.pairs(WriteMode::Append).auto_compact(false), 1, epochs_of(0..1, "a", |key| [key])).unwrap();
    let copy = |is_behind: bool| {
        let (source, store) = (table.source().columns(["k", "v"]).follow(is_behind), store.clone());
        let options = pairs(store.options(), WriteMode::Mirror).on_restart(Restart::Resume);
        let ran = on_workers(1, move |worker| {
            let (source, sink) = worker.dataflow::<u64, _, _>(|scope| {
                let (rows, source) = scope.source_delta::<Pair>(&source);
                (source, rows.sink_delta(&options))
            });
            if is_behind {
                let behind = || sink.metrics().inputs.first().map(|input| (input.backlog, input.unit));
                let is_writing =
                    || store.take_requests().iter().any(|own| own.starts_with("put") && own.contains("part-"));
                eventually("the first commit is under way", || {
                    worker.step() && sink.check().map(|()| is_writing()).unwrap()
                });
                // The claim before the three commits has no rows, so it may count as done.
                assert!(matches!(behind(), Some((3 | 4, "versions"))), "{:?}", behind());
                assert!(sink.metrics().lag >= Duration::from_secs(3600), "{:?}", sink.metrics());
                store.stall.store(false, SeqCst);
                eventually("it has caught up", || worker.step() && behind() == Some((0, "versions")));
                assert_eq!(sink.metrics().inputs[0].lag, Duration::ZERO);
                source.stop_following();
            }
            sink.finish(worker).map(drop)
        });
        assert_eq!(ran, [Ok(Ok(()))]);
    };
    copy(false);
    let before = table.version();
    run(&table.pairs(WriteMode::Append).auto_compact(false), 1, epochs_of(1..4, "a", |key| [key])).unwrap();
    for version in before + 1..=table.version() {
        let time = table.actions(version, "commitInfo")[0]["timestamp"].as_u64().unwrap();
        edit_json(&table.log_file(version), |text| text.replace(&time.to_string(), &(time - 3_600_000).to_string()));
    }
    store.stall.store(true, SeqCst);
    store.on_put(|path| path.contains("part-").then_some(Mishap::Stalled));
    store.take_requests();
    copy(true);
}

#[test]
fn files_count_from_their_arrival_until_they_are_committed() {
    let table = Table::new();
    let first = table.file("in/1.csv", "id\n1\n");
    let folder = first.strip_suffix("/1.csv").unwrap();
    table.load(&[folder], "").ok();
    (2..=4).for_each(|id| drop(table.file(&format!("in/{id}.csv"), format!("id\n{id}\n"))));
    std::thread::sleep(Duration::from_secs(2));
    // With this trigger the first file is committed, and the others are read and wait.
    let flags = "--follow --settle 10ms --metrics-addr 127.0.0.1:0 --set heartbeat=1s --set trigger=1h";
    let follower = Running::start(&mut table.load_command(&[folder], flags));
    let address = follower.address();
    let left = || 4 - table.rows().len();
    let is_counted = |count: Option<f64>| count == Some(left() as f64) && left() < 3;
    eventually("they are counted", || is_counted(metric(&address, "input_backlog", "unit=\"files\"")));
    assert!(
        metric(&address, "input_lag_seconds", folder) >= Some(2.0) && metric(&address, "lag_seconds", "") >= Some(2.0)
    );
    eventually("the record has them", || is_counted(table.runs().last().unwrap()["inputs"][0]["backlog"].as_f64()));
    follower.signal("INT");
    follower.wait().ok();
    assert_eq!((&table.runs().last().unwrap()["lag_ms"], table.rows().len()), (&0.into(), 4));
}
