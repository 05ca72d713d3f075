//! The table that the examples in the documentation read.

/// Hidden lines for an example. They move to a new folder, and write `lake/orders` there: the row `("ada", 1)` of
/// `customer` and `day` in epoch 0 and version 1, and `("bob", 2)` in the next.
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
