//! What a release stored, every later one resumes.
//!
//! Each folder of `tests/fixtures` holds what `write` made with the release that brought a format, and is never edited.
//! Format 1 also has the table `view`, which its `ddlake sql` made of `sales` and `loaded`. Later ones have the tables of
//! [`added`].
//! For a new format, run these tests with `NEW_FIXTURES` naming a new folder there.

mod added;

use std::path::{Path, PathBuf};
use std::time::Duration;

use object_store::ObjectStoreExt;
use serde_json::json;

use crate::support::*;

/// A key, a value and a sequence.
type Row = (i64, String, i64);

const MODES: [WriteMode; 5] =
    [WriteMode::Mirror, WriteMode::Upsert, WriteMode::Append, WriteMode::Overwrite, WriteMode::Changelog];

/// In stored JSON, it stands for the folder that holds the tables.
const HERE: &str = "/FOLDER";

fn row(key: i64, sequence: i64) -> Row {
    (key, ["a", "b c"][key as usize % 2].into(), sequence)
}

fn options(folder: &Path, mode: WriteMode) -> SinkOptions {
    let options = SinkOptions::new(folder.join(mode.to_string())).column_names(["k", "v", "n"]).write_mode(mode);
    let forever = Duration::from_secs(1 << 32);
    let options = match mode {
        WriteMode::Mirror => options.partition_by(["v"]).checkpoint_interval(2),
        WriteMode::Upsert | WriteMode::History => {
            options.merge_keys(["k"]).sequence_column("n").tombstone_retention(forever).change_data_feed(true)
        }
        WriteMode::Append => options.bucket_by(["k"], 3).app_id("a stream"),
        WriteMode::Overwrite => options.deletion_vectors(false),
        _ => options,
    };
    options.on_restart(Restart::Resume)
}

/// Feeds an epoch with an offset for each list of updates, and gives the offset and the epoch that it started from.
fn feed(options: SinkOptions, epochs: Vec<Vec<(Row, isize)>>) -> (u64, Vec<(String, String)>) {
    let ran = on_workers(1, move |worker| {
        let (mut input, sink) = build(worker, &options);
        let point = sink.resume_point(worker).unwrap();
        for (epoch, updates) in (point.epoch..).zip(&epochs) {
            updates.iter().for_each(|(row, diff)| input.update_at(row.clone(), epoch, *diff));
            sink.record_offset(epoch, "queue", 10 * epoch).unwrap();
            commit(worker, &mut input, &sink, epoch).unwrap();
        }
        drop(input);
        sink.finish(worker).unwrap();
        (point.epoch, point.offsets.into_iter().collect())
    });
    ran[0].clone().unwrap()
}

fn updates(mode: WriteMode, epoch: u64) -> Vec<(Row, isize)> {
    let updates: Vec<_> = match epoch {
        0 => (0..1500).map(|key| (row(key, 1), 1)).collect(),
        1 => (0..1500).step_by(5).map(|key| (row(key, 1), -1)).chain([(row(2000, 1), 1)]).collect(),
        // In `upsert`, the last is older than its key's tombstone.
        _ => vec![(row(1, 1), -1), (row(2001, 1), 1), (row(5, 0), 1)],
    };
    updates.into_iter().filter(|(_, diff)| *diff > 0 || mode != WriteMode::Append).collect()
}

fn ddlake_in(folder: &Path, arguments: &str) -> Ran {
    Running::start(ddlake_command(&Vec::from_iter(arguments.split(' '))).current_dir(folder)).wait()
}

/// Loads a folder of files into one table, and another table into a copy.
fn load(folder: &Path) {
    ddlake_in(folder, "load in --table loaded").ok();
    ddlake_in(folder, "load upsert --table copy").ok();
}

fn write() -> Table {
    let all = Table::new();
    for mode in MODES {
        feed(options(all.scratch.path(), mode), vec![updates(mode, 0), updates(mode, 1)]);
    }
    all.file("in/1.csv", "id\n1\n");
    load(all.scratch.path());
    added::write(&all);
    all
}

fn copy(from: &Path, to: &Path, [old, new]: [&str; 2]) {
    for path in files_in(from) {
        let (mut bytes, copy) = (std::fs::read(&path).unwrap(), to.join(path.strip_prefix(from).unwrap()));
        if path.extension().is_some_and(|kind| kind == "json") {
            bytes = resealed(String::from_utf8(bytes).unwrap().replace(old, new)).into();
        }
        std::fs::create_dir_all(copy.parent().unwrap()).and_then(|()| std::fs::write(copy, bytes)).unwrap();
    }
}

/// Goes on with a copy of the tables that every format has, and returns that copy.
fn assert_resumes(fixtures: &Path) -> Table {
    let all = Table::new();
    let folder = all.scratch.path();
    copy(fixtures, folder, [HERE, folder.to_str().unwrap()]);
    for mode in MODES {
        let table = Table { path: folder.join(mode.to_string()), ..Table::new() };
        let monitor = Running::start(&mut ddlake_command(&["monitor", table.name(), "--listen=127.0.0.1:0"]));
        let address = monitor.address();
        eventually("the old run shows", || http(&address, "GET /", &address).contains(">finished<"));
        assert_eq!(feed(options(folder, mode), vec![updates(mode, 2)]), (2, vec![("queue".into(), "10".into())]));
        let mut model = Vec::new();
        for (epoch, ((k, v, n), diff)) in
            (0..3).flat_map(|epoch| updates(mode, epoch).into_iter().map(move |u| (epoch, u)))
        {
            match mode {
                WriteMode::Changelog => model.push(format!("{k}|{v}|{n}|{epoch}|{diff}")),
                WriteMode::Upsert if n == 0 => {}
                _ if diff > 0 => model.push(format!("{k}|{v}|{n}")),
                _ => model.retain(|text| *text != format!("{k}|{v}|{n}")),
            }
        }
        model.sort();
        assert!(table.rows() == model, "{mode}");
        let stream = if mode == WriteMode::Append { "a stream" } else { "default" };
        assert_eq!(table.history().app_id(stream).frontier(), Some(3));
        // Buckets and statistics must not rule out a row.
        let found = table.ddlake("read", "--where k=7 --columns k --format csv").ok();
        assert_eq!(found.stdout, "k\n7\n", "{mode}");
        table.verify();
        assert!(table.live_files().iter().all(|add| add["deletionVector"]["storageType"] != "i"), "{mode}");
    }
    all.file("in/2.csv", "id\n2\n");
    load(folder);
    assert_eq!(rows_in(&folder.join("loaded"), None), ["1", "2"]);
    assert!(rows_in(&folder.join("copy"), None) == rows_in(&folder.join("upsert"), None));
    let copied = History::read(folder.join("copy")).unwrap();
    assert_eq!(copied.versions().iter().filter_map(|version| version.rows_added).sum::<u64>(), 1202);
    all
}

#[test]
fn the_tables_of_this_build_resume() {
    let (written, scratch) = (write(), tempfile::tempdir().unwrap());
    let fixtures = std::env::var_os("NEW_FIXTURES").map_or(scratch.path().join("new"), PathBuf::from);
    assert!(!fixtures.exists(), "{fixtures:?} exists, and fixtures are never written again");
    copy(written.scratch.path(), &fixtures, [written.scratch.path().to_str().unwrap(), HERE]);
    added::assert_resumes(&assert_resumes(&fixtures));
}

#[test]
fn the_tables_of_every_format_resume() {
    let new = Table::new();
    run(&new.pairs(WriteMode::Append), 1, [put(1, "a", 0)]).unwrap();
    for format in 1..=new.actions(1, "commitInfo")[0]["ddlake"]["format"].as_u64().unwrap() {
        let all = assert_resumes(&Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/format-{format}")));
        if format > 1 {
            added::assert_resumes(&all);
        }
    }
}

/// Trino's own checkpoint would keep the highest of the state's ids, which format 1 chose at random.
#[test]
fn a_stream_of_format_1_that_trino_could_write_gets_a_checkpoint_at_once() {
    let (store, folder) = (spy::Spy::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/format-1/append"));
    for path in files_in(&folder) {
        let name = format!("t/{}", path.strip_prefix(&folder).unwrap().display()).into();
        futures::executor::block_on(store.inner.put(&name, std::fs::read(&path).unwrap().into())).unwrap();
    }
    let options = store.options().column_names(["k", "v", "n"]).write_mode(WriteMode::Append).app_id("a stream");
    for (epoch, checkpoints) in [(2, 1), (3, 0)] {
        feed(options.clone().on_restart(Restart::Resume), vec![updates(WriteMode::Append, epoch)]);
        let is_checkpoint = |request: &&String| request.starts_with("put") && request.contains(".checkpoint.");
        assert_eq!(store.take_requests().iter().filter(is_checkpoint).count(), checkpoints);
    }
}

#[test]
fn a_load_with_nothing_new_still_replaces_inline_vectors() {
    let table = Table::new();
    let file = table.file("a.csv", "id\n1\n2\n");
    table.load(&[&file], "--set merge_keys=id --workers 1").ok();
    // The vector of row 0, as format 1 wrote it.
    let mut bitmap = 1681511377u32.to_le_bytes().to_vec();
    roaring::RoaringTreemap::from_iter([0u64]).serialize_into(&mut bitmap).unwrap();
    let mut add = table.actions(1, "add").remove(0);
    let (remove, padded) = (add.clone(), [&bitmap[..], &[0; 2]].concat());
    add["deletionVector"] = json!({"storageType": "i", "pathOrInlineDv": z85::encode(padded), "sizeInBytes": bitmap.len(), "cardinality": 1});
    table.commit(&[json!({"remove": remove}), json!({"add": add})]);
    assert_says(&table.load(&[&file], "--set merge_keys=id").ok().stderr, &["nothing new"]);
    assert_eq!(
        (&table.live_files()[0]["deletionVector"]["storageType"], table.rows()),
        (&"u".into(), vec!["2".into()])
    );
}

#[test]
fn a_view_of_format_1_is_rebuilt_once() {
    let all = Table::new();
    let (folder, fixtures) = (all.scratch.path(), Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/format-1"));
    copy(&fixtures, folder, [HERE, folder.to_str().unwrap()]);
    let query = "SELECT k, sum(x) AS x FROM sales JOIN loaded ON k = id GROUP BY k";
    all.file("view.sql", format!("INSERT INTO view {query} WITH (table_path = 'view')"));
    let run = || ddlake_in(folder, "sql view.sql --input=sales=sales --input=loaded=loaded").ok().stderr;
    assert_says(&run(), &["has no stored state", "added 0 and removed 0"]);
    std::fs::remove_file(folder.join("sales/1.csv")).unwrap();
    all.file("sales/2.csv", "k,x\n1,10\n");
    assert!(!run().contains("read again"));
    assert_eq!(rows_in(&folder.join("view"), None), ["1|15"]);
}
