//! `write_mode = history`, `delete_when` and raw change events.

use std::collections::BTreeMap;
use std::time::Duration;

use differential_deltalake::Persist;
use rand::prelude::*;

use crate::support::*;

/// A key, a sequence, and a value or none for a delete.
type Event = (i64, i64, Option<i64>);

/// The history that `events` have, whatever their order.
fn model(events: &[Event]) -> Vec<String> {
    let sorted: BTreeMap<_, _> = events.iter().map(|(key, sequence, value)| ((*key, *sequence), *value)).collect();
    let version = |((key, from), value): (&(i64, i64), &Option<i64>)| {
        let next = sorted.range((*key, from + 1)..(key + 1, i64::MIN)).next();
        Some(format!("{key}|{from}|{}|{from}|{}", (*value)?, next.map_or("null".into(), |((_, to), _)| to.to_string())))
    };
    let mut rows: Vec<_> = sorted.iter().filter_map(version).collect();
    rows.sort();
    rows
}

#[test]
fn late_and_repeated_events_find_their_place_through_restarts_on_any_workers() {
    for seed in 0..25 {
        let (rng, table) = (&mut StdRng::seed_from_u64(seed), Table::new());
        let event = |sequence| (rng.random_range(0..4), sequence, rng.random_bool(0.7).then(|| rng.random_range(0..3)));
        let mut events: Vec<Event> = (0..40).map(event).collect();
        events.extend(events.clone().choose_multiple(rng, 8));
        events.shuffle(rng);
        let options =
            table.options().column_names(["id", "seq", "n"]).write_mode(WriteMode::History).merge_keys(["id"]);
        let options = options.sequence_column("seq").delete_when("n IS NULL");
        for (nth, own) in events.chunks(16).enumerate() {
            let trigger =
                *[Trigger::Progress, Trigger::Epoch, Trigger::Every(Duration::from_secs(1))].choose(rng).unwrap();
            let mut steps = Vec::new();
            for (epoch, event) in (nth as u64 * 16..).zip(own) {
                steps.push(Update(*event, epoch, 1));
                steps.extend([Some(Advance(epoch + 1)), None].choose(rng).unwrap().clone());
                steps.extend((trigger == Trigger::Progress && rng.random_bool(0.3)).then_some(Commit(epoch)));
            }
            run(&options.clone().trigger(trigger), rng.random_range(1..=3), steps).unwrap();
            assert_eq!(table.rows(), model(&events[..nth * 16 + own.len()]), "seed {seed}");
        }
        table.verify();
    }
}

#[test]
fn a_collections_history_has_its_epochs_as_times() {
    let table = Table::new();
    let options = table.pairs(WriteMode::History).merge_keys(["k"]);
    let steps =
        [put(1, "a", 0), retract(1, "a", 2), put(1, "b", 2), put(1, "b", 3), retract(1, "b", 5), put(1, "b", 6)];
    run(&options, 2, steps.clone()).unwrap();
    let rows = ["1|a|0|2", "1|b|2|5", "1|b|6|null"];
    assert_eq!(table.rows(), rows);
    assert_eq!(run(&options.clone().on_restart(Restart::Replay), 3, steps).unwrap().skipped_updates, 6);
    assert_eq!(table.rows(), rows);

    let refused = run(&options.trigger(Trigger::Epoch), 2, [put(2, "c", 7), put(1, "d", 8), put(1, "e", 8)]);
    assert_refused(refused, ErrorKind::Data, &["epoch 8", "(k = 1) has two different inserts"]);
    assert_eq!(table.rows().last().unwrap(), "2|c|7|null");
}

#[test]
fn a_view_with_stored_state_restarts_into_its_history() {
    use differential_dataflow::input::Input;

    let table = Table::new();
    let options = table.options().column_names(["word", "count"]).write_mode(WriteMode::History).merge_keys(["word"]);
    for workers in 1..=3 {
        let options = options.clone();
        let ran = Cluster::new(workers).run(move |worker| {
            let (mut words, sink) = worker.dataflow::<u64, _, _>(|scope| {
                let (input, words) = scope.new_collection::<String, isize>();
                (input, words.persist("words").count().sink_delta(&options))
            });
            words.advance_to(sink.resume_epoch(worker)?);
            words.update("a".into(), isize::from(worker.index() == 0));
            drop(words);
            sink.finish(worker)
        });
        ran.unwrap();
    }
    assert_eq!(table.rows(), ["a|1|0|1", "a|2|1|2", "a|3|2|null"]);
}

#[test]
fn a_marked_row_ends_a_version_among_a_collections_updates() {
    let table = Table::new();
    let options = table.options().column_names(["id", "seq", "n"]).write_mode(WriteMode::History).merge_keys(["id"]);
    let options = options.sequence_column("seq").delete_when("n IS NULL");
    let events: [Event; 5] = [(1, 1, Some(1)), (2, 1, Some(1)), (1, 2, None), (1, 3, Some(2)), (2, 4, None)];
    let steps = events.into_iter().zip([0, 0, 1, 1, 1]).map(|(event, epoch)| Update(event, epoch, 1));
    run(&options, 2, steps.chain([Update(events[1], 1, -1)]).collect::<Vec<_>>()).unwrap();
    assert_eq!(table.rows(), model(&events));
}

#[test]
fn no_change_within_one_file_is_lost() {
    let flags = "--set write_mode=history --set merge_keys=id";
    assert_eq!(loaded(&["id,n\n1,a\n1,b\n1,a\n", "id,n\n1,a\n"], flags).1, "1|a|0|0 1|a|0|null 1|b|0|0");
    let tied = loaded(
        &["id,t,n\n1,5,a\n1,5,b\n1,7,c\n", "id,t,n\n1,5,a\n1,5,b\n"],
        &format!("{flags} --set sequence_column=t"),
    );
    assert_eq!(tied.1, "1|5|a|5|5 1|5|b|5|7 1|7|c|7|null");
}

#[test]
fn a_snapshot_and_a_truncate_among_change_events() {
    let event =
        |op: &str, lsn: i64, n: i64| format!(r#"{{"op":"{op}","after":{{"id":1,"n":{n}}},"source":{{"lsn":{lsn}}}}}"#);
    let files = [event("r", 10, 1), event("u", 8, 2), event("r", 20, 2), r#"{"op":"t","source":{"lsn":30}}"#.into()];
    let (_, rows) = loaded(&files, "--set write_mode=history --set merge_keys=id --set sequence_column=source.lsn");
    assert_eq!(rows, "1|1|10|0|8 1|2|8|8|30");
}

#[test]
fn a_marked_row_deletes_its_key_in_an_upsert() {
    let files = ["id,op\n1,I\n2,I\n3,I\n3,D\n", "id,op\n1,D\n2,\n"];
    assert_eq!(loaded(&files, "--set merge_keys=id --set delete_when=op='D'").1, "2|null");
    let table = Table::new();
    let file = table.file("1.csv", files[0]);
    table.load(&[&file], "--set merge_keys=id --set delete_when=gone=1").refused(&["`delete_when`", "gone"]);
}

#[test]
fn raw_events_are_rows() {
    let insert = r#"{"schema":{},"payload":{"op":"c","before":null,"after":{"id":1},"source":{"lsn":1}}}"#;
    let delete = r#"{"op":"d","before":{"id":1},"after":null,"source":{"lsn":2}}"#;
    let (_, rows) = loaded(&[format!("{insert}\nnull\n{delete}\n")], "--raw-events");
    assert_eq!(rows, "c|null|{id: 1}|{lsn: 1} d|{id: 1}|null|{lsn: 2}");
}
