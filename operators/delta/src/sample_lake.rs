//! The table that the examples in the documentation read.

/// Hidden setup lines for a doc example. They change to a temporary folder and write the table `lake/orders`, with the
/// columns `customer` and `day`: `("ada", 1)` in epoch 0 and version 1, and `("bob", 2)` in epoch 1 and version 2.
#[macro_export]
macro_rules! sample_lake {
    () => {
        r#"# let folder = tempfile::tempdir().unwrap();
# std::env::set_current_dir(&folder).unwrap();
# timely::execute_directly(|worker| {
#     use differential_dataflow::input::Input;
#     use differential_deltalake::{SinkDelta, SinkOptions, Trigger};
#     let options = SinkOptions::new("lake/orders").column_names(["customer", "day"]).trigger(Trigger::Epoch);
#     let (mut input, sink) = worker.dataflow::<u64, _, _>(|scope| {
#         let (input, rows) = scope.new_collection::<(String, i32), isize>();
#         (input, rows.sink_delta(&options))
#     });
#     input.update_at(("ada".into(), 1), 0, 1);
#     input.update_at(("bob".into(), 2), 1, 1);
#     drop(input);
#     sink.finish(worker).unwrap();
# });"#
    };
}
