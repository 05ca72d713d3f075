use differential_dataflow::input::Input;
use differential_deltalake::{Cluster, Error, Persist, SinkDelta, SinkOptions};

fn main() -> Result<(), Error> {
    let options = SinkOptions::new("lake/words").column_names(["word", "count"]);
    let summaries = Cluster::new(2).run(move |worker| {
        let (mut words, sink) = worker.dataflow::<u64, _, _>(|scope| {
            let (input, words) = scope.new_collection::<String, isize>();
            (input, words.persist("words").count().sink_delta(&options))
        });
        let epoch = sink.resume_epoch(worker)?;
        words.advance_to(epoch);
        if worker.index() == 0 {
            "to be or not to be".split(' ').for_each(|word| words.insert(word.into()));
            words.advance_to(epoch + 1);
            words.remove("not".into()); // Deletes a row of the table.
            words.insert("be".into()); // Updates another.
        }
        drop(words);
        sink.finish(worker)
    })?;
    println!("lake/words is at version {}", summaries[0].version);
    Ok(())
}
