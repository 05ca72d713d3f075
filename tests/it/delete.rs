//! `Delete` and `ddlake delete`. The module `purge` tests what erases the rows for good.

use std::collections::BTreeMap;

use rand::prelude::*;

use crate::support::*;

fn delete(table: &Table, condition: &str) -> u64 {
    Delete::new(&table.path, condition).run().unwrap().rows
}

#[test]
fn deletes_between_and_beside_upserts_equal_the_model() {
    for seed in 0..24 {
        let (rng, table) = (&mut StdRng::seed_from_u64(seed), Table::new());
        let mut options = table.options().column_names(["k", "v", "n"]).write_mode(WriteMode::Upsert).merge_keys(["k"]);
        options = options.sequence_column("n").deletion_vectors(rng.random()).change_data_feed(rng.random());
        options = [options.clone().partition_by(["v"]), options.clone().bucket_by(["k"], 3), options]
            [seed as usize % 3]
            .clone();
        // Each key has its value, or none once it is deleted, and its highest sequence.
        let (mut model, mut steps) = (BTreeMap::<i64, (Option<i64>, i64)>::new(), Vec::new());
        for _ in 0..8 {
            let mut updates = Vec::new();
            for key in (0..12).choose_multiple(rng, 6) {
                let (value, sequence) = (rng.random_range(0..3), rng.random_range(0..8));
                updates.push((key, value, sequence));
                if model.get(&key).is_none_or(|(old, last)| sequence > *last || (sequence == *last && old.is_some())) {
                    model.insert(key, (Some(value), sequence));
                }
            }
            let (value, least) = (rng.random_range(0..3), rng.random_range(0..12));
            let deleted = model.iter_mut().filter(|(key, (own, _))| *own == Some(value) && **key >= least);
            let count = deleted.map(|(_, (own, _))| *own = None).count() as u64;
            let mut rows: Vec<_> =
                model.iter().filter_map(|(key, (own, n))| Some(format!("{key}|{}|{n}", (*own)?))).collect();
            rows.sort();
            steps.push((updates, format!("v = {value} AND k >= {least}"), count, rows));
        }
        for steps in steps.chunks(rng.random_range(1..=8)) {
            let (options, steps, path) = (options.clone(), steps.to_vec(), table.path.clone());
            let ran = on_workers(rng.random_range(1..=3), move |worker| {
                let (mut input, sink) = build::<(i64, i64, i64)>(worker, &options);
                for (epoch, (updates, condition, count, rows)) in (sink.resume_epoch(worker)?..).zip(&steps) {
                    updates.iter().filter(|_| worker.index() == 0).for_each(|row| input.update_at(*row, epoch, 1));
                    commit(worker, &mut input, &sink, epoch)?;
                    if worker.index() == 0 {
                        assert_eq!(Delete::new(&path, condition).run()?.rows, *count, "seed {seed}");
                        assert_eq!(rows_in(&path, None), *rows, "seed {seed}");
                    }
                }
                drop(input);
                sink.finish(worker).map(drop)
            });
            assert!(ran.iter().all(|own| *own == Ok(Ok(()))), "seed {seed}: {ran:?}");
        }
        table.verify();
        let (changes, summary) = read(&table.source().changes_from(0), 2).unwrap();
        assert_eq!(accumulated(&changes, summary.version.unwrap()), table.rows(), "seed {seed}");
    }
}

#[test]
fn a_live_sink_goes_on_in_each_mode_that_is_no_mirror() {
    for (mode, expected) in
        [(WriteMode::Append, "1|b 2|a"), (WriteMode::Upsert, "1|b 2|a"), (WriteMode::Changelog, "1|b|1|1 2|a|0|1")]
    {
        let table = Table::new();
        let delete = Delete::new(&table.path, "k = 1");
        let meanwhile = move || assert_eq!(delete.run().unwrap().rows, 1);
        around(&table.pairs(mode), vec![pair(1, "a"), pair(2, "a")], meanwhile, vec![(pair(1, "b"), 1)]).unwrap();
        assert_eq!(table.rows().join(" "), expected, "{mode}");
        table.verify();
        check_table(&table.path);
    }
}

#[test]
fn a_followed_history_loses_a_keys_versions_and_no_old_event_brings_them_back() {
    let table = Table::new();
    table.file("in/1.csv", "id,seq\n1,1\n1,3\n2,1\n");
    let flags = "--follow --settle 10ms --set write_mode=history --set merge_keys=id --set sequence_column=seq";
    let follower = Running::start(&mut table.load_command(&[&format!("{}/in", table.scratch.path().display())], flags));
    table.await_rows("1|1|1|3 1|3|3|null 2|1|1|null");
    assert_says(&table.ddlake("delete", "--where id=1").ok().stderr, &["deleted 2 rows, and left tombstones"]);
    table.deliver("in/2.csv", "id,seq\n1,1\n1,3\n2,2\n");
    table.await_rows("2|1|1|2 2|2|2|null");
    table.deliver("in/3.csv", "id,seq\n1,4\n");
    table.await_rows("1|4|4|null 2|1|1|2 2|2|2|null");
    follower.signal("INT");
    follower.wait().ok();
}

#[test]
fn a_mirror_is_refused_and_its_source_is_named() {
    let (source, copy, view) = (Table::new(), Table::new(), Table::new());
    source.load(&[&source.file("a.csv", "id\n1\n2\n")], "--set merge_keys=id").ok();
    copy.load(&[source.name()], "--set write_mode=mirror").ok();
    copy.ddlake("delete", "--where id=1").refused(&["mirror of the table", source.name(), "delete the rows there"]);
    run(&view.pairs(WriteMode::Mirror), 1, [put(1, "a", 0)]).unwrap();
    assert_refused(Delete::new(&view.path, "k = 1").run(), ErrorKind::Options, &["mirror", "a program"]);

    // The remedy works.
    assert_eq!(delete(&source, "id = 1"), 1);
    copy.load(&[source.name()], "--set write_mode=mirror").ok();
    assert_eq!((copy.rows(), view.rows().len()), (vec!["2".into()], 1));
}

#[test]
fn a_null_meets_no_condition_and_a_bad_condition_changes_nothing() {
    let table = Table::new();
    table.load(&[&table.file("a.csv", "id,city\n1,Oslo\n2,\n3,Lima\n")], "").ok();
    let version = table.version();
    for (condition, word) in [("town = 'Oslo'", "town"), ("", "filter"), ("id = 'one'", "one"), ("id = 1; DROP", ";")] {
        ddlake(&["delete", table.name(), "--where", condition]).refused(&[word]);
    }
    assert_says(&table.ddlake("delete", "--where id>1 --dry-run").ok().stderr, &["would delete 2 rows"]);
    assert_eq!((delete(&table, "id = 9"), table.version()), (0, version));
    assert_eq!(delete(&table, "city <> 'Oslo'"), 1);
    assert_eq!(table.rows(), ["1|Oslo", "2|null"]);

    table.alter(|metadata| metadata["configuration"]["delta.appendOnly"] = "true".into());
    table.ddlake("delete", "--where id=1").refused(&["delta.appendOnly"]);
}

#[test]
fn a_deleted_row_is_not_loaded_again_and_a_restore_brings_it_back() {
    let table = Table::new();
    let (file, flags) = (table.file("in/1.csv", "id,n\n1,5\n2,5\n"), "--set merge_keys=id --set sequence_column=n");
    table.load(&[&file], flags).ok();
    let before = table.version();
    delete(&table, "id = 1");
    table.load(&[&file], flags).ok();
    assert_eq!(table.rows(), ["2|5"]);
    table.ddlake("restore", &format!("--version {before}")).ok();
    table.load(&[&table.file("in/2.csv", "id,n\n2,6\n")], flags).ok();
    assert_eq!(table.rows(), ["1|5", "2|6"]);
}
