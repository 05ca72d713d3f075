//! A sink follows the log: other programs' edits and restores, and a table that is no longer the one it knew.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use differential_deltalake::AfterRestore;
use futures::TryStreamExt;
use object_store::{ObjectStore, ObjectStoreExt};

use crate::support::spy::{Mishap, Spy};
use crate::support::*;

/// Python `deltalake` changes no row of a table with deletion vectors.
fn upserts(table: &Table) -> SinkOptions {
    table.pairs(WriteMode::Upsert).deletion_vectors(false)
}

#[test]
fn an_upsert_deletes_a_key_that_another_writer_has_just_inserted() {
    let table = Table::new();
    let other = table.pairs(WriteMode::Append).app_id("other");
    let insert = move || drop(run(&other, 1, [put(2, "theirs", 0), put(3, "theirs", 0)]).unwrap());
    around(&table.pairs(WriteMode::Upsert), vec![pair(1, "a")], insert, vec![(pair(2, ""), -1)]).unwrap();
    assert_eq!(table.rows(), ["1|a", "3|theirs"]);
}

#[test]
fn an_upsert_goes_on_after_each_kind_of_edit() {
    let merge = "table.merge(pa.table({'k': [2, 9], 'v': ['m', 'm']}), 's.k = t.k', 's', 't')\
        .when_matched_update_all().when_not_matched_insert_all().execute()";
    for (code, expected) in [
        ("write_deltalake(table, pa.table({'k': [2, 9], 'v': ['twin', 'new']}), mode='append')", "1|a 2|b 4|a 9|new"),
        ("table.delete('k IN (2, 4)'); table.vacuum(0, False, False)", "1|a 2|b"),
        ("table.update({'v': \"'u'\"}, predicate='k > 1')", "1|a 2|b 4|u"),
        ("table.update({'k': '2'}, predicate='k = 1')", "2|b 4|a"),
        (merge, "1|a 2|b 4|a 9|m"),
    ] {
        let table = Table::new();
        let before = (1..5).map(|key| pair(key, "a")).collect();
        around(&upserts(&table), before, outside(&table, code), vec![(pair(2, "b"), 1), (pair(3, "a"), -1)]).unwrap();
        assert_eq!(table.rows().join(" "), expected, "{code}");
    }
}

#[test]
fn a_column_that_another_program_adds_is_null_in_our_new_rows_and_kept_in_theirs() {
    let table = Table::new();
    let add = "write_deltalake(table, pa.table({'k': [8, 9], 'v': ['t', 't'], 'n': [80, 90]}), mode='append', \
        schema_mode='merge')";
    around(&upserts(&table), vec![pair(1, "a")], outside(&table, add), vec![(pair(8, "b"), 1)]).unwrap();
    run(&upserts(&table), 1, [put(2, "c", 2)]).unwrap();
    assert_eq!(table.rows(), ["1|a|null", "2|c|null", "8|b|80", "9|t|90"]);
}

#[test]
fn a_mirror_stops_at_an_edit_though_it_has_nothing_to_commit() {
    let (table, source) = (Table::new(), Table::new());
    let options = table.pairs(WriteMode::Mirror).deletion_vectors(false);
    let edit = outside(&table, "table.delete('k = 1')");
    let idle = on_workers(1, move |worker| {
        let (mut input, sink) = build(worker, &options);
        input.insert(pair(1, "a"));
        commit(worker, &mut input, &sink, 0)?;
        edit();
        sink.wait_for(worker, 1)
    });
    assert_refused(idle[0].clone().unwrap(), ErrorKind::Conflict, &["(DELETE)", "reconcile"]);

    let copy = Table::new();
    run(&source.pairs(WriteMode::Append), 1, [put(1, "a", 0)]).unwrap();
    copy.load(&[source.name()], "").ok();
    run(&copy.pairs(WriteMode::Append).app_id("other"), 1, [put(2, "stray", 0)]).unwrap();
    copy.load(&[source.name()], "").refused(&["reconcile"]);
}

#[test]
fn a_sink_never_commits_into_another_table_at_its_path() {
    for makes_anew in [false, true] {
        let table = Table::new();
        let (path, options) = (table.path.clone(), table.pairs(WriteMode::Upsert));
        let replace = move || {
            std::fs::remove_dir_all(&path).unwrap();
            if makes_anew {
                run(&options, 1, [put(7, "new", 0)]).unwrap();
            }
        };
        let ran = around(&table.pairs(WriteMode::Upsert), vec![pair(1, "a")], replace, vec![(pair(1, "b"), 1)]);
        assert_refused(ran, ErrorKind::Conflict, &[if makes_anew { "was replaced" } else { "was removed" }]);
        assert!(!table.log_file(2).exists());
        assert!(!makes_anew || table.rows() == ["7|new"]);
    }
}

#[test]
fn a_put_that_stalls_while_the_log_is_cleaned_is_not_called_durable() {
    let (store, version) = (Spy::new(), |number: u64| format!("t/_delta_log/{number:020}.json"));
    let (stalls, stalled) = std::sync::mpsc::channel();
    let mut stalls = Some(stalls);
    store.stall.store(true, Ordering::SeqCst);
    store.on_put(move |path| stalls.take_if(|_| path == version(2))?.send(()).ok().map(|()| Mishap::Stalled));
    let options = pairs(store.options(), WriteMode::Append);
    let (newer, store_of_newer) = (options.clone().app_id("newer").checkpoint_interval(5), Arc::clone(&store));
    let newer = std::thread::spawn(move || {
        stalled.recv().unwrap();
        run(&newer, 1, epochs_of(0..4, "newer", |epoch| [10 + epoch])).unwrap();
        for number in 0..5 {
            futures::executor::block_on(store_of_newer.inner.delete(&version(number).into())).unwrap();
        }
        // A put is prompt if it takes under a second.
        std::thread::sleep(std::time::Duration::from_millis(1100));
        store_of_newer.stall.store(false, Ordering::SeqCst);
    });
    assert_refused(run(&options, 1, epochs_of(0..2, "a", |epoch| [epoch])), ErrorKind::Conflict, &["cleaned up"]);
    newer.join().unwrap();
    let stored: Vec<_> = futures::executor::block_on(store.inner.list(None).try_collect()).unwrap();
    assert!(stored.iter().all(|file| file.location.as_ref() != version(2)));
}

#[test]
fn after_another_programs_restore_a_load_stops_once_and_goes_on_as_told() {
    let overwrite = "write_deltalake(table, pa.table({'id': [7]}), mode='overwrite')";
    for (undo, choice, expected) in [
        ("table.restore(1)", "reload", "1 2 3"),
        ("table.restore(1)", "skip", "1 3"),
        (overwrite, "reload", "1 2 3 7"),
        (overwrite, "skip", "3 7"),
    ] {
        let table = Table::new();
        let file = |id: i64| table.file(&format!("in/{id}.csv"), format!("id\n{id}\n"));
        let folder = table.scratch.path().join("in");
        let load = |flags: &str| table.load(&[folder.to_str().unwrap()], flags);
        [1, 2].into_iter().for_each(|id| _ = (file(id), load("").ok()));
        outside(&table, undo)();
        file(3);
        load("").refused(&["after_restore = reload", "after_restore = skip"]);
        load(&format!("--set after_restore={choice}")).ok();
        load("").ok();
        assert_eq!(table.rows().join(" "), expected, "{undo} {choice}");
    }
}

#[test]
fn a_restore_to_a_restore_goes_back_to_what_that_one_held() {
    for is_ours in [false, true] {
        let table = Table::new();
        let [a, b] = ["1", "2"].map(|id| table.file(&format!("{id}.csv"), format!("id\n{id}\n")));
        [&a, &b].into_iter().for_each(|file| drop(table.load(&[file], "").ok()));
        outside(&table, "table.restore(1)")();
        table.load(&[&a, &b], "--set after_restore=reload").ok();
        if is_ours {
            drop(Restore::new(&table.path, 4).run().unwrap())
        } else {
            outside(&table, "table.restore(4)")()
        }
        table.load(&[&a, &b], "--set after_restore=reload").ok();
        assert_eq!(table.rows(), ["1", "2"]);
    }
}

#[test]
fn a_restore_is_noticed_after_the_log_has_lost_it_and_a_compaction_is_not_taken_for_one() {
    for (code, stops, expected) in [("table.restore(1)", true, "1 3"), ("table.optimize.compact()", false, "1 2 3")] {
        let table = Table::new();
        let [a, b, c] = ["1", "2", "3"].map(|id| table.file(&format!("{id}.csv"), format!("id\n{id}\n")));
        [&a, &b].into_iter().for_each(|file| drop(table.load(&[file], "").ok()));
        outside(&table, code)();
        outside(&table, "table.alter.set_table_description('later'); table.create_checkpoint()")();
        (0..table.version()).for_each(|version| std::fs::remove_file(table.log_file(version)).unwrap());
        if stops {
            table.load(&[&a, &b, &c], "").refused(&["may have restored", "after_restore = skip", "new `app_id`"]);
            table.load(&[&a, &b], "--set after_restore=skip").ok();
        }
        table.load(&[&a, &b, &c], "").ok();
        assert_eq!(table.rows().join(" "), expected, "{code}");
    }
}

/// Trino's vacuum takes every old file outside the log's folder that the log does not name as data.
#[test]
fn a_streams_state_in_an_object_store_outlives_the_loss_of_its_folder() {
    let store = Spy::new();
    let options = store.options().column_names(["k", "s"]).write_mode(WriteMode::Upsert).deletion_vectors(false);
    let options = options.merge_keys(["k"]).sequence_column("s");
    let paths = || -> Vec<_> {
        let listed = store.inner.list(None).map_ok(|file| file.location);
        futures::executor::block_on(listed.try_collect()).unwrap()
    };
    let deletes = (0..3u64).flat_map(|epoch| [Update((epoch as i64, 5i64), epoch, -1), Commit(epoch)]);
    run(&options, 1, deletes.collect::<Vec<_>>()).unwrap();
    Vacuum::new(store.location()).retain(std::time::Duration::ZERO).force(true).run().unwrap();
    let in_folder = |folder: &str| {
        paths().iter().filter(|path| path.as_ref().starts_with(folder) && path.extension().is_some()).count()
    };
    assert_eq!(in_folder("t/_delta_log/.ddlake/default"), in_folder("t/_ddlake/default"));
    for path in paths().iter().filter(|path| path.as_ref().starts_with("t/_ddlake")) {
        futures::executor::block_on(store.inner.delete(path)).unwrap();
    }
    run(&options, 1, [Update((1i64, 4i64), 3, 1), Update((2, 6), 3, 1)]).unwrap();
    assert_eq!(store.rows(None), ["2|6"]);
}

#[test]
fn other_writers_commits_are_searched_for_a_restore_only_once() {
    let (table, file) = (Table::new(), |table: &Table| table.file("a.csv", "id\n1\n"));
    table.load(&[&file(&table)], "").ok();
    (2..1100).for_each(|version| std::fs::write(table.log_file(version), "{\"commitInfo\":{}}\n").unwrap());
    (0..2).for_each(|_| drop(table.load(&[&file(&table)], "").ok()));
    assert_eq!((table.version(), &table.actions(1100, "txn")[0]["version"]), (1100, &1099.into()));
}

#[test]
fn a_live_sink_stops_at_a_restore_unless_it_may_skip() {
    let table = Table::new();
    run(&upserts(&table), 1, [put(1, "a", 0)]).unwrap();
    let with = |options: &SinkOptions| {
        around(options, vec![pair(2, "a")], outside(&table, "table.restore(1)"), vec![(pair(3, "a"), 1)])
    };
    assert_refused(with(&upserts(&table)), ErrorKind::Conflict, &["restored the table to version 1"]);
    with(&upserts(&table).after_restore(AfterRestore::Skip)).unwrap();
    assert_eq!(table.rows(), ["1|a", "3|a"]);
}

#[test]
fn of_two_overlapping_loads_one_finishes() {
    let table = Table::new();
    (0..300).for_each(|id| drop(table.file(&format!("in/{id}.csv"), format!("id\n{id}\n"))));
    let folder = table.scratch.path().join("in");
    let first = Running::start(&mut table.load_command(&[folder.to_str().unwrap()], ""));
    eventually("the first load commits", || table.log_file(3).exists());
    table.load(&[folder.to_str().unwrap()], "").ok();
    first.wait();
    assert_eq!(table.rows().len(), 300);
}

#[test]
fn an_overwrite_that_fails_leaves_the_streams_state() {
    let table = Table::new();
    let good = table.file("1.csv", "id\n1\n");
    table.load(&[&good], "--set app_id=a").ok();
    table.load(&[&table.file("bad.csv", "id\nx\n")], "--set app_id=a --set write_mode=overwrite").refused(&[]);
    table.load(&[&good], "--set app_id=a").ok();
    assert_eq!(table.rows(), ["1"]);
}

/// Trino's checkpoints keep the highest version of a `txn`, and not the latest.
#[test]
fn no_txn_ever_falls() {
    let table = Table::new();
    let files: Vec<_> = (0..20).map(|id| table.file(&format!("{id}.csv"), format!("id\n{id}\n"))).collect();
    let files: Vec<_> = files.iter().map(String::as_str).collect();
    table.load(&files, "--set app_id=a").ok();
    Restore::new(&table.path, 1).run().unwrap();
    table.load(&files, "--set app_id=a").ok();
    table.load(&files[..1], "--set app_id=a --set write_mode=overwrite").ok();
    let mut last = std::collections::HashMap::new();
    for txn in (0..=table.version()).flat_map(|version| table.actions(version, "txn")) {
        let version = txn["version"].as_i64();
        assert!(last.insert(txn["appId"].to_string(), version).flatten() < version, "{txn}");
    }
    assert_eq!(last.len(), 7);
}
