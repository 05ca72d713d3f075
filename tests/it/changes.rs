//! What a delete costs in tables without deletion vectors, and in those with a change data feed.

use std::sync::atomic::Ordering;

use rand::prelude::*;

use crate::support::model::{Story, Stream};
use crate::support::spy::Spy;
use crate::support::*;

#[test]
fn copy_on_write_rewrites_only_the_files_that_lose_rows_and_suits_old_readers() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Upsert).deletion_vectors(false);
    let mut steps = epochs_of(0..3, "a", |epoch| 3 * epoch..3 * epoch + 3);
    steps.extend([put(4, "b", 3), Commit(3), retract(3, "a", 4)]);
    let summary = run(&options, 2, steps).unwrap();
    assert_eq!((summary.commits[3].rows_added, summary.commits[3].rows_removed), (1, 1));
    let removed = table.actions(4, "remove");
    assert_eq!((removed.len(), &removed[0]["path"]), (1, &table.actions(2, "add")[0]["path"]));
    assert_eq!(table.actions(0, "protocol")[0]["minReaderVersion"], 1);
    table.python(
        "
expected = pa.table({'k': [0, 1, 2, 4, 5, 6, 7, 8], 'v': list('aaabaaaa')})
assert_reads(table, expected)
assert_same(DeltaTable(table).to_pyarrow_table(), expected, 'the pyarrow engine')",
    );
    check_table(&table.path);
}

#[test]
fn load_cdf_gives_exactly_each_versions_changes() {
    let tables: Vec<_> = (0..32).map(|_| Table::new()).collect();
    let mut arguments = Vec::new();
    for (table, seed) in tables.iter().zip(0..) {
        let stream = Stream::of_seed(seed);
        let story = Story::random(stream, 24, false, &mut StdRng::seed_from_u64(seed));
        let steps = story.epochs.iter().zip(0..).flat_map(|(updates, epoch)| {
            updates
                .iter()
                .map(move |(row, diff)| Update(row.clone(), epoch, *diff as isize))
                .chain((epoch % 3 > 0).then_some(Commit(epoch)))
        });
        let options = stream.configure(table.options()).change_data_feed(true).deletion_vectors(seed < 16);
        run(&options, 1 + seed as usize % 3, steps.collect::<Vec<_>>()).unwrap();
        assert_eq!(table.rows(), story.states[24].texts());
        arguments.extend([table.name(), if stream.keyed { "k" } else { "" }]);
    }
    python("import feed\nfor table, key in zip(sys.argv[1::2], sys.argv[2::2]): feed.check(table, key)", &arguments);
}

#[test]
fn the_feed_is_exact_through_overwrites_replaced_partitions_and_restores() {
    let table = Table::new();
    let upsert = table.pairs(WriteMode::Upsert).partition_by(["v"]);
    run(&upsert, 1, epochs_of(0..1, "a", |_| 0..6)).unwrap();
    // Turned on in a table that exists, and for retractions that hold only their key.
    run(&upsert.change_data_feed(true), 1, [retract(1, "?", 1), put(2, "b", 1), put(7, "b", 1)]).unwrap();
    run(&table.pairs(WriteMode::Append).app_id("day").replace_partitions(true), 1, [put(8, "a", 0)]).unwrap();
    Restore::new(&table.path, 3).run().unwrap();
    Restore::new(&table.path, 1).run().unwrap();
    Restore::new(&table.path, 3).run().unwrap();
    run(&table.pairs(WriteMode::Overwrite).app_id("anew"), 1, [put(9, "c", 0)]).unwrap();
    table.python("import feed; feed.check(table, '', first=4); feed.check(table, 'k', first=2, last=3)");
    let clash = Table::new().pairs(WriteMode::Append).column_names(["k", "_change_type"]).change_data_feed(true);
    assert_refused(run(&clash, 1, [put(1, "a", 0)]), ErrorKind::Schema, &["`_change_type`", "rename"]);
}

#[test]
fn an_old_row_costs_the_pages_that_hold_it() {
    let store = Spy::new();
    let options = pairs(store.options(), WriteMode::Upsert).change_data_feed(true);
    let noise = |key: i64| format!("{:032x}", xxhash_rust::xxh3::xxh3_128(&key.to_le_bytes()));
    let spy = store.clone();
    on_workers(1, move |worker| {
        let (mut input, sink) = build(worker, &options);
        (0..200_000).for_each(|key| input.insert(pair(key, &noise(key))));
        commit(worker, &mut input, &sink, 0).unwrap();
        [5, 150_000].into_iter().for_each(|key| input.insert(pair(key, "new")));
        drop(input);
        let summary = sink.finish(worker).unwrap();
        let (read, stored) = (spy.bytes_read.load(Ordering::SeqCst), summary.commits[0].bytes_written);
        assert!(read > 0 && read < stored / 30, "{read} of {stored} bytes");
    })
    .remove(0)
    .unwrap();
}

#[test]
fn a_retraction_of_a_whole_row_reads_no_old_file() {
    let store = Spy::new();
    let options = store.options().column_names(["k", "v"]).change_data_feed(true);
    let spy = store.clone();
    on_workers(1, move |worker| {
        let (mut input, sink) = build(worker, &options);
        (0..1000).for_each(|key| input.insert(pair(key, "old")));
        commit(worker, &mut input, &sink, 0).unwrap();
        spy.take_requests();
        [5, 150].into_iter().for_each(|key| input.remove(pair(key, "old")));
        commit(worker, &mut input, &sink, 1).unwrap();
        let requests = spy.take_requests();
        assert!(requests.iter().any(|request| request.contains("cdc-")), "{requests:?}");
        assert!(!requests.iter().any(|request| request.contains("part-")), "{requests:?}");
        drop(input);
        sink.finish(worker).unwrap();
    })
    .remove(0)
    .unwrap();
}
