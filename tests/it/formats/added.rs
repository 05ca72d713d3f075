//! The fixtures of what format 2 added: stored state, the stored index, histories, purges and the horizon of a load.

use std::path::Path;
use std::time::{Duration, SystemTime};

use differential_dataflow::input::Input;
use differential_deltalake::Persist;

use super::{ddlake_in, feed, options, row};
use crate::support::*;

/// Between them, these store groups, distinct values, both sides of a join, first rows and sorted rows.
const VIEWS: &str = "
    INSERT INTO totals
    SELECT k, sum(x) AS x, sum(x / 4e0) AS quarter, max(x) AS most, count(DISTINCT x) AS kinds
    FROM sales JOIN upsert USING (k) GROUP BY k WITH (table_path = 'totals');
    INSERT INTO best SELECT x FROM sales ORDER BY x DESC LIMIT 2 WITH (table_path = 'best');
    INSERT INTO steps SELECT x, lag(x) OVER (ORDER BY x) AS previous FROM sales WITH (table_path = 'steps');
";

fn refresh_views(folder: &Path) {
    ddlake_in(folder, "sql views.sql --input=sales=sales --input=upsert=upsert").ok();
}

fn count_words(folder: &Path, text: &'static str) {
    let options = SinkOptions::new(folder.join("words")).column_names(["word", "count"]);
    let ran = on_workers(1, move |worker| {
        let (mut words, sink) = worker.dataflow::<u64, _, _>(|scope| {
            let (input, words) = scope.new_collection::<String, isize>();
            (input, words.persist("words").count().sink_delta(&options))
        });
        words.advance_to(sink.resume_epoch(worker).unwrap());
        text.split(' ').for_each(|word| words.insert(word.into()));
        drop(words);
        sink.finish(worker).unwrap();
    });
    ran[0].clone().unwrap();
}

/// With this limit, a run that ends with over 512 rows stores their index.
fn indexed(folder: &Path) -> SinkOptions {
    options(&folder.join("indexed"), WriteMode::Upsert).memory_limit(256 << 10)
}

fn purged(folder: &Path) -> SinkOptions {
    options(&folder.join("purged"), WriteMode::Upsert)
}

fn copy_purged(folder: &Path) {
    ddlake_in(folder, "load purged/upsert --table purged/copy").ok();
}

pub fn write(all: &Table) {
    let folder = all.scratch.path();
    all.file("views.sql", VIEWS);
    all.file("sales/1.csv", "k,x\n1,1\n2,2\n2,8\n");
    refresh_views(folder);
    std::fs::remove_file(folder.join("sales/1.csv")).unwrap();
    count_words(folder, "to be or not to be");

    feed(indexed(folder), vec![(0..600).map(|key| (row(key, 2), 1)).collect()]);
    feed(options(folder, WriteMode::History), vec![vec![(row(1, 1), 1), (row(2, 5), -1)]]);

    feed(purged(folder), vec![vec![(row(1, 1), 1), (row(2, 1), 1)]]);
    ddlake_in(folder, "delete purged/upsert --where k=1").ok();
    copy_purged(folder);
    ddlake_in(folder, "delete purged/upsert --where k=1 --purge").ok();

    all.file("inbox/1.csv", "id\n1\n");
    ddlake_in(folder, "load inbox --table forgetful").ok();
    std::thread::sleep(Duration::from_millis(1200));
    all.file("inbox/2.csv", "id\n2\n");
    ddlake_in(folder, "load inbox --table forgetful --forget-after 1s").ok();
    std::fs::remove_dir_all(folder.join("inbox")).unwrap();
}

/// The other fixtures have gone on already, so `upsert` has lost the key 1.
pub fn assert_resumes(all: &Table) {
    let folder = all.scratch.path();
    let rows = |name: &str| rows_in(&folder.join(name), None).join(" ");

    // The first file of `sales` is gone, so only the stored state has its rows.
    all.file("sales/2.csv", "k,x\n2,2\n3,5\n");
    refresh_views(folder);
    assert_eq!(["totals", "best", "steps"].map(rows), ["2|12|3.0|8|2 3|5|1.25|5|1", "5 8", "1|null 2|1 2|2 5|2 8|5"]);
    count_words(folder, "be");
    assert_eq!(rows("words"), "be|3 not|1 or|1 to|2");

    let mut index = files_in(&folder.join("indexed"));
    index.retain(|path| path.parent().unwrap().ends_with("index"));
    feed(indexed(folder), vec![vec![(row(6, 3), 1), (row(8, 1), 1)]]);
    assert!(!index.is_empty() && index.iter().all(|path| path.exists()), "the index was built again");
    let expected = (0..600).map(|key| row(key, if key == 6 { 3 } else { 2 })).map(|(k, v, n)| format!("{k}|{v}|{n}"));
    let mut expected: Vec<_> = expected.collect();
    expected.sort();
    assert_eq!(rows("indexed/upsert"), expected.join(" "));

    feed(options(folder, WriteMode::History), vec![vec![(row(1, 3), 1), (row(2, 2), 1)]]);
    assert_eq!(rows("history"), "1|b c|1|1|3 1|b c|3|3|null 2|a|2|2|5");

    feed(purged(folder), vec![vec![(row(1, 1), 1), (row(4, 1), 1)]]);
    copy_purged(folder);
    assert_eq!(["purged/upsert", "purged/copy"].map(rows), ["2|a|1 4|a|1"; 2]);

    let late = all.file("inbox/3.csv", "id\n3\n");
    std::fs::File::open(late).unwrap().set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30)).unwrap();
    ddlake_in(folder, "load inbox --table forgetful").refused(&["3.csv", "forgotten"]);
    all.deliver("inbox/3.csv", "id\n3\n");
    ddlake_in(folder, "load inbox --table forgetful").ok();
    assert_eq!(rows("forgetful"), "1 2 3");
}
