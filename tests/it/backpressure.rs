//! A store that falls behind slows the input.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::support::spy::{Mishap, Spy};
use crate::support::*;

/// How many epochs were fed, once that has stopped rising.
fn once_still(fed: &AtomicU64) -> u64 {
    let mut last = 0;
    eventually("the input stops", || {
        std::thread::sleep(Duration::from_millis(300));
        std::mem::replace(&mut last, fed.load(SeqCst)) == last && last > 0
    });
    last
}

#[test]
fn a_stalled_store_stops_the_input_until_it_recovers() {
    const EPOCHS: u64 = 400;
    for stalled in ["part-", "00001.json"] {
        let (store, fed) = (Spy::new(), Arc::new(AtomicU64::new(0)));
        store.stall.store(true, SeqCst);
        store.on_put(move |path| path.contains(stalled).then_some(Mishap::Stalled));
        let (options, counter) = (pairs(store.options(), WriteMode::Upsert).memory_limit(4 << 20), fed.clone());
        let program = move |worker: &mut timely::worker::Worker| {
            let (mut input, sink) = build(worker, &options);
            for epoch in (0..EPOCHS).filter(|_| worker.index() == 1).collect::<Vec<_>>() {
                (0..100).for_each(|key| input.insert((key + 100 * epoch as i64, "x".repeat(1000))));
                input.advance_to(epoch + 1);
                input.flush();
                counter.store(epoch + 1, SeqCst);
                sink.wait_for_room(worker)?;
            }
            drop(input);
            sink.finish(worker)
        };
        let run = std::thread::spawn(move || on_workers(2, program));
        let last = once_still(&fed);
        // An epoch is 100 KB, so the limit is 42 of them. Two intervals more may have left memory for the store
        // before it is known to be stalled, and how large they are depends on how the threads were scheduled.
        assert!(last <= 3 * 42, "{last} epochs were fed to a stalled store");
        store.stall.store(false, SeqCst);
        run.join()
            .unwrap()
            .into_iter()
            .for_each(|summary| assert_eq!(summary.unwrap().unwrap().rows_added, 100 * EPOCHS));
    }
}

#[test]
fn tiny_epochs_that_each_need_a_version_stop_the_input_too() {
    let store = Spy::new();
    store.stall.store(true, SeqCst);
    store.on_put(|path| path.contains("00001.json").then_some(Mishap::Stalled));
    let (options, fed) =
        (pairs(store.options(), WriteMode::Append).trigger(Trigger::Epoch), Arc::new(AtomicU64::new(0)));
    let (counter, spy) = (fed.clone(), store.clone());
    let program = move |worker: &mut timely::worker::Worker| {
        let (mut input, sink) = build(worker, &options);
        for epoch in (0..20_000).take_while(|_| spy.stall.load(SeqCst)) {
            input.insert(pair(0, "a"));
            input.advance_to(epoch + 1);
            input.flush();
            counter.store(epoch + 1, SeqCst);
            sink.wait_for_room(worker)?;
        }
        drop(input);
        sink.finish(worker)
    };
    let run = std::thread::spawn(move || on_workers(1, program));
    let last = once_still(&fed);
    // 1,024 may wait, beside two cuts of as many.
    assert!(last <= 3 * 1030, "{last} epochs were fed to a stalled store");
    store.stall.store(false, SeqCst);
    assert_eq!(run.join().unwrap().remove(0).unwrap().unwrap().commit_count, fed.load(SeqCst));
}

#[test]
fn room_never_waits_for_an_open_epoch_or_a_timer() {
    let table = Table::new();
    let options =
        table.pairs(WriteMode::Mirror).memory_limit(256 << 10).trigger(Trigger::Every(Duration::from_secs(3600)));
    let summaries = on_workers(2, move |worker| {
        let (mut input, sink) = build(worker, &options);
        for batch in 0..60 {
            (0..500).for_each(|key| input.insert(pair(key + 500 * batch, "some text")));
            input.advance_to(batch as u64 / 20);
            input.flush();
            sink.wait_for_room(worker).unwrap();
        }
        drop(input);
        sink.finish(worker).unwrap().rows_added
    });
    assert_eq!((summaries, table.rows().len()), (vec![Ok(60_000); 2], 60_000));
}

#[test]
fn an_append_is_stored_while_its_epoch_is_open_and_can_still_be_retracted() {
    for (retracts, is_pooled) in [(false, false), (true, false), (true, true)] {
        let table = Table::new();
        let options = table.pairs(WriteMode::Append).memory_limit(1 << 20).optimize_write(is_pooled);
        let (options, path) = (options.partition_by(["v"]).auto_compact(false), table.path.clone());
        let data_files = move || files_in(&path).iter().filter(|path| path.to_str().unwrap().contains("part-")).count();
        let (stored, value) = (data_files.clone(), |key: i64| ["a", "b"][key as usize % 2]);
        let summaries = on_workers(2, move |worker| {
            let (mut input, sink) = build(worker, &options);
            for batch in (worker.index() as i64..40).step_by(2) {
                (500 * batch..).take(500).for_each(|key| input.insert(pair(key, value(key))));
                input.flush();
                sink.wait_for_room(worker).unwrap();
            }
            eventually("files are stored", || worker.step() && (is_pooled || stored() > 0));
            if retracts && worker.index() == 0 {
                (0..20_000).step_by(7).for_each(|key| input.remove(pair(key, value(key))));
            }
            drop(input);
            sink.finish(worker).unwrap().commit_count
        });
        let kept = (0..20_000).filter(|key| !retracts || key % 7 != 0);
        assert!(summaries == [Ok(1), Ok(1)] && table.rows() == texts(kept.map(|key| (key, value(key)))));
        eventually("no recalled file is left", || data_files() == table.live_files().len());
    }
}
