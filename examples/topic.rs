//! Three tables fed exactly once from one Kafka-like topic, on any number of workers and processes.
//!
//! `cargo run --release --example topic -- FOLDER RECORDS [-w WORKERS] [-n PROCESSES -p PROCESS -h HOSTFILE]`
//!
//! `FOLDER/payments` gets every record, `FOLDER/latest` each account's last one, and `FOLDER/totals` each account's
//! sum. The sums are stored state, so no run reads the topic from its beginning again. Kill any process at any moment,
//! and start again with another number of workers or processes: the tables end the same. `latest` commits less often
//! than the others, so a kill nearly always falls between their commits.

use std::collections::BTreeMap;
use std::time::Duration;

use differential_dataflow::input::Input;
use differential_dataflow::operators::CountTotal;
use differential_deltalake::{Cluster, Persist, SinkDelta, SinkOptions, Trigger, WriteMode, resume_together};
use rand::Rng;
use serde::{Deserialize, Serialize};

type Failure = Box<dyn std::error::Error + Send + Sync>;

const PARTITIONS: usize = 6;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Payment {
    account: u64,
    part: u32,
    position: u64,
    cents: u64,
}

/// Stands for a broker: the record at an offset of a partition is always the same.
fn fetch(partition: usize, offset: u64) -> Payment {
    let account = (offset * 7919 % 1000) * PARTITIONS as u64 + partition as u64;
    Payment { account, part: partition as u32, position: offset, cents: offset * 31 % 10_000 }
}

/// The next offset to read from a partition.
fn position(offsets: &BTreeMap<String, String>, partition: usize) -> Result<u64, Failure> {
    Ok(offsets.get(&format!("topic/{partition}")).map_or(Ok(0), |offset| offset.parse())?)
}

fn main() -> Result<(), Failure> {
    let mut arguments = std::env::args().skip(1);
    let usage = "usage: topic FOLDER RECORDS [-w WORKERS] [-n PROCESSES -p PROCESS -h HOSTFILE]";
    let (folder, records) = arguments.next().zip(arguments.next().and_then(|n| n.parse::<u64>().ok())).ok_or(usage)?;
    let end = records / PARTITIONS as u64;
    let every = SinkOptions::new(format!("{folder}/payments")).write_mode(WriteMode::Append);
    let latest = SinkOptions::new(format!("{folder}/latest"))
        .write_mode(WriteMode::Upsert)
        .merge_keys(["account"])
        .sequence_column("position")
        .trigger(Trigger::Every(Duration::from_millis(200)));
    let totals = SinkOptions::new(format!("{folder}/totals")).column_names(["account", "payments", "cents"]);

    let summaries = Cluster::from_args(std::env::args())?.run(move |worker| -> Result<_, Failure> {
        let (mut input, sinks) = worker.dataflow::<u64, _, _>(|scope| {
            let (input, payments) = scope.new_collection::<Payment, isize>();
            let sums = payments.clone().explode(|payment| Some((payment.account, (1isize, payment.cents as isize))));
            let sums = sums.persist("totals").count_total();
            (input, [payments.clone().sink_delta(&every), payments.sink_delta(&latest), sums.sink_delta(&totals)])
        });
        let mut points = resume_together(worker, &sinks.each_ref())?.sinks;
        points.sort_by_key(|point| point.epoch);
        points.dedup_by_key(|point| point.epoch);
        let mine = (worker.index()..PARTITIONS).step_by(worker.peers());
        let mut next = mine.map(|p| Ok((p, position(&points[0].offsets, p)?))).collect::<Result<Vec<_>, Failure>>()?;
        input.advance_to(points[0].epoch);

        // A sink that is ahead drops the epochs before its frontier. So the records that it holds, and
        // no others, are fed before that frontier.
        let mut ahead = points[1..].iter();
        while ahead.len() > 0 || next.iter().any(|(_, offset)| *offset < end) {
            let catch_up = ahead.next();
            let epoch = catch_up.map_or(*input.time(), |ahead| ahead.epoch - 1);
            input.advance_to(epoch);
            for (partition, offset) in &mut next {
                let until = match catch_up {
                    Some(ahead) => position(&ahead.offsets, *partition)?,
                    // As with a real broker, no two runs get the same batches.
                    None => end.min(*offset + rand::rng().random_range(1..200)).max(*offset),
                };
                (*offset..until).for_each(|offset| input.insert(fetch(*partition, offset)));
                *offset = until;
                sinks.iter().try_for_each(|sink| sink.record_offset(epoch, format!("topic/{partition}"), until))?;
            }
            input.advance_to(epoch + 1);
            input.flush();
            // Workers keep in step, a few epochs ahead of the first table.
            sinks[0].wait_for(worker, epoch.saturating_sub(2))?;
            sinks[1..].iter().try_for_each(|sink| sink.wait_for_room(worker))?;
        }
        drop(input);
        let [every, latest, totals] = sinks;
        Ok([
            ("payments", every.finish(worker)?),
            ("latest", latest.finish(worker)?),
            ("totals", totals.finish(worker)?),
        ])
    })?;

    for (name, summary) in &summaries[0] {
        let (added, skipped) = (summary.rows_added, summary.skipped_updates);
        println!("{folder}/{name}: added {added} rows, and skipped {skipped} records that it already held");
    }
    Ok(())
}
