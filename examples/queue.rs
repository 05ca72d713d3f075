//! Applies the messages of a queue, and continues from its stored offset. The manual explains it.
//!
//! `cargo run --example queue`, once: it expects that `lake/stock` does not exist.

use differential_dataflow::input::Input;
use differential_deltalake::{Cluster, Error, SinkDelta, SinkOptions, WriteMode};

const QUEUE: [(&str, i32); 3] = [("nail", 10), ("bolt", 4), ("nail", 9)];

/// Applies the messages before offset `end` that the table does not hold yet, and returns how many rows it wrote.
fn run(end: usize) -> Result<u64, Error> {
    let options = SinkOptions::new("lake/stock")
        .column_names(["item", "count"])
        .write_mode(WriteMode::Upsert)
        .merge_keys(["item"]);
    let summaries = Cluster::new(1).run(move |worker| {
        let (mut input, sink) = worker.dataflow::<u64, _, _>(|scope| {
            let (input, stock) = scope.new_collection::<(String, i32), isize>();
            (input, stock.sink_delta(&options))
        });
        let resume = sink.resume_point(worker)?;
        let start: usize = resume.offsets.get("queue").map_or(0, |offset| offset.parse().expect("a number"));
        input.advance_to(resume.epoch);
        for (epoch, offset) in (resume.epoch..).zip(start..end) {
            let (item, count) = QUEUE[offset];
            input.insert((item.to_string(), count));
            sink.record_offset(epoch, "queue", offset + 1)?;
            input.advance_to(epoch + 1);
            input.flush();
            sink.wait_for_room(worker)?;
        }
        drop(input);
        sink.finish(worker)
    })?;
    Ok(summaries[0].rows_added)
}

fn main() -> Result<(), Error> {
    assert_eq!(run(2)?, 2);
    assert_eq!(run(3)?, 1); // The second run reads only the third message.
    Ok(())
}
