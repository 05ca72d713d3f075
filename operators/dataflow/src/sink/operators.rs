//! The public sink traits, and the route and write operators behind them.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use differential_dataflow::VecCollection;
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::options::{SinkConfig, SinkOptions, WriteMode};
use differential_deltalake_core::row::schema;
use differential_deltalake_core::row::serde_rows::RowEncoder;
use differential_deltalake_delta::stream::fencing::SinkInput;
use serde::Serialize;
use serde::de::DeserializeOwned;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::Capability;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::progress::frontier::MutableAntichain;

use super::handle::DeltaSink;
use super::history::{encode_by_epoch, sink_history};
use super::io::IoEventSender;
use super::node::SinkNode;
use super::routing::{ArrowAdapter, DataMessage, InputAdapter, SerdeAdapter};
use super::wiring::SinkWiring;
use crate::cluster::failure_watch::FailureWatcher;
use crate::context::DataflowContext;
use crate::control_channel::ControlChannel;
use crate::epoch::{Epoch, to_epoch};
use crate::sealed::Sealed;
use crate::teardown::DataflowDropGuard;

/// Serde rows are buffered until there are this many, or until their epoch closes.
const MIN_CHUNK_ROWS: usize = 1024;

/// Sinks a collection of serde rows into a Delta table.
pub trait SinkDelta<T: Epoch>: Sealed {
    /// Keeps the table of `options` equal to the collection. Call it on every worker.
    ///
    /// The table's columns are derived from the row type. This call never fails: the handle returns any error.
    ///
    /// ```
    /// use differential_dataflow::input::Input;
    /// use differential_deltalake::{SinkDelta, SinkOptions, WriteMode};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("stock");
    /// let options = SinkOptions::new(path).column_names(["item", "left"]).write_mode(WriteMode::Upsert).merge_keys(["item"]);
    /// let summary = timely::execute_directly(move |worker| {
    ///     let (mut stock, sink) = worker.dataflow::<u64, _, _>(|scope| {
    ///         let (input, stock) = scope.new_collection::<(String, i32), isize>();
    ///         (input, stock.sink_delta(&options))
    ///     });
    ///     for (epoch, left) in [(0, 10), (1, 9)] {
    ///         stock.insert(("nail".into(), left));
    ///         stock.advance_to(epoch + 1);
    ///         stock.flush();
    ///         sink.wait_for(worker, epoch)?;
    ///     }
    ///     drop(stock);
    ///     sink.finish(worker)
    /// })?;
    /// assert_eq!((summary.rows_added, summary.rows_removed, summary.frontier), (2, 1, 2));
    /// # Ok::<(), differential_deltalake::Error>(())
    /// ```
    fn sink_delta(self, options: &SinkOptions) -> DeltaSink<T>;
}

impl<T, D, R> SinkDelta<T> for VecCollection<'_, T, D, R>
where
    T: Epoch,
    D: Serialize + DeserializeOwned + 'static,
    R: TryInto<i64> + 'static,
{
    fn sink_delta(self, options: &SinkOptions) -> DeltaSink<T> {
        let options = &SinkConfig { is_serde: true, ..options.clone().into() };
        let encoder = RowEncoder::new::<D>(options);
        if options.write_mode == WriteMode::History {
            let input = encoder.as_ref().map(|own| (own.schema.clone(), own.schema.clone())).map_err(Clone::clone);
            return sink_history(self.inner, options, input, move |earliest, updates| {
                encode_by_epoch(encoder.as_ref().map_err(Clone::clone)?, earliest, updates)
            });
        }
        let adapter = encoder.map(|encoder| (encoder.schema.clone(), SerdeAdapter::<D, R>::new(encoder)));
        build(self.inner, options, adapter)
    }
}

/// Sinks a stream of Arrow batches into a Delta table, without converting them to rows.
pub trait SinkDeltaArrow<T: Epoch>: Sealed {
    /// Like [`SinkDelta::sink_delta`], for batches that have the columns of `schema`.
    ///
    /// With [`SinkOptions::schema_evolution`] and [`SinkOptions::merge_schema`], later batches may have other columns.
    ///
    /// ```
    /// use differential_deltalake::arrow::array::{Int64Array, RecordBatch};
    /// use differential_deltalake::{DiffBatch, SinkDeltaArrow, SinkOptions};
    /// use timely::dataflow::operators::vec::Input;
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("ids");
    /// let ids = RecordBatch::try_from_iter([("id", std::sync::Arc::new(Int64Array::from(vec![1, 2, 1])) as _)])?;
    /// let summary = timely::execute_directly(move |worker| {
    ///     let (mut input, sink) = worker.dataflow::<u64, _, _>(|scope| {
    ///         let (input, batches) = scope.new_input();
    ///         (input, batches.sink_delta_arrow(ids.schema(), &SinkOptions::new(path)))
    ///     });
    ///     input.send(DiffBatch::new(ids, [1, 1, -1])?);
    ///     drop(input);
    ///     sink.finish(worker)
    /// })?;
    /// assert_eq!(summary.rows_added, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    fn sink_delta_arrow(self, schema: SchemaRef, options: &SinkOptions) -> DeltaSink<T>;
}

impl<T: Epoch> SinkDeltaArrow<T> for StreamVec<'_, T, DiffBatch> {
    fn sink_delta_arrow(self, schema: SchemaRef, options: &SinkOptions) -> DeltaSink<T> {
        let options = &SinkConfig::from(options.clone());
        let input = schema::stored(schema.fields()).and_then(|declared| {
            if !options.column_names.is_empty() {
                return Err(error!(Options, "`column_names` is for tuples; name the columns in the batches' schema"));
            }
            let fields = options.schema.as_ref().map(|explicit| schema::overridden(declared.fields(), explicit));
            let stored = schema::stored(&fields.transpose()?.unwrap_or_else(|| declared.fields().clone()))?;
            Ok((Arc::new(declared), Arc::new(stored)))
        });
        if options.write_mode == WriteMode::History {
            let of_epoch = |epoch, batches: Vec<_>| Ok(batches.into_iter().map(|own| (epoch, own)).collect());
            return sink_history(self, options, input, of_epoch);
        }
        build(self, options, input.map(|(declared, stored)| (stored, ArrowAdapter::new(declared))))
    }
}

pub(super) fn build<T: Epoch, F: InputAdapter<T>>(
    stream: StreamVec<'_, T, F::Item>,
    options: &SinkConfig,
    adapter: Result<(SchemaRef, F)>,
) -> DeltaSink<T> {
    let scope = stream.scope();
    let worker = scope.worker();
    let mut route = OperatorBuilder::new("DeltaRoute".into(), scope);
    let mut updates = route.new_input(stream, Pipeline);
    let (mut output, data_messages) = route.new_output::<Vec<DataMessage>>();
    let mut write = OperatorBuilder::new("DeltaWrite".into(), scope);
    let mut data_messages = write.new_input(data_messages, Exchange::new(|message: &DataMessage| message.to as u64));

    let address = write.operator_info().address;
    let control = ControlChannel::new(worker, address.clone());
    let (io_sender, io_events) = IoEventSender::channel(worker.sync_activator_for(address.to_vec()));
    let wiring = SinkWiring {
        worker: worker.index(),
        workers: worker.peers(),
        control,
        io_sender,
        io_events,
        route_operator: scope.activator_for(route.operator_info().address),
        write_operator: scope.activator_for(address.clone()),
        watcher: FailureWatcher::new(worker, &address),
        context: DataflowContext::of(scope),
    };
    let input = adapter.as_ref().map_err(Clone::clone).and_then(|(schema, _)| {
        Ok(SinkInput { schema: schema.clone(), state: Default::default(), first_epoch: to_epoch(&T::minimum())? })
    });
    let node = Rc::new(RefCell::new(SinkNode::new(wiring, options, input)));
    DataflowContext::of(scope).add_sink(&node, scope.activator_for(address.clone()));

    let mut routing =
        RouteOperator { adapter: adapter.ok().map(|(_, adapter)| adapter), node: node.clone(), capability: None };
    route.build(|_| {
        move |frontiers| {
            if routing.node.borrow().is_starting() {
                return;
            }
            let mut output = output.activate();
            updates.for_each(|time, items| {
                routing.accept(time.retain_least(0), items);
                routing.send(|capability, data_messages| output.give(capability, data_messages));
            });
            routing.flush(&frontiers[0]);
            routing.send(|capability, data_messages| output.give(capability, data_messages));
            routing.release_capability();
        }
    });

    let guard = DataflowDropGuard(node.clone());
    write.build_reschedule(|_| {
        move |frontiers| {
            let mut node = guard.0.borrow_mut();
            node.receive();
            if !node.is_starting() {
                data_messages.for_each(|_, messages| {
                    for message in messages.drain(..) {
                        node.on_data_message(message);
                    }
                });
            }
            node.work(frontiers[0].frontier().first().map(to_epoch).transpose());
            // A failed sink keeps its operator, so that it learns when the other workers have left.
            !node.has_succeeded()
        }
    });
    DeltaSink::new(node, worker.clone(), address[0])
}

/// The state of the route operator, which turns input into data messages.
struct RouteOperator<T: Epoch, F> {
    adapter: Option<F>,
    node: Rc<RefCell<SinkNode>>,
    /// The capability for the earliest update that is buffered and not yet sent.
    capability: Option<Capability<T>>,
}

impl<T: Epoch, F: InputAdapter<T>> RouteOperator<T, F> {
    fn accept(&mut self, capability: Option<Capability<T>>, items: &mut Vec<F::Item>) {
        let mut node = self.node.borrow_mut();
        let (Some(adapter), Some(router)) = (&mut self.adapter, node.router()) else { return items.clear() };
        let Some(capability) = capability else {
            return node
                .fail(error!(Data, "updates came with no capability, so their epoch may have closed; give them one"));
        };
        if let Err(error) = adapter.accept(capability.time(), items, router) {
            node.fail(error);
        }
        if self.capability.as_ref().is_none_or(|held| capability.time() < held.time()) {
            self.capability = Some(capability);
        }
    }

    fn flush(&mut self, frontier: &MutableAntichain<T>) {
        let closed = self.capability.as_ref().is_some_and(|held| !frontier.less_equal(held.time()));
        match (&mut self.adapter, self.node.borrow_mut().router()) {
            (Some(adapter), Some(router)) if closed || adapter.buffered_rows() >= MIN_CHUNK_ROWS => {
                adapter.flush(router)
            }
            (adapter, None) => *adapter = None,
            _ => {}
        }
    }

    fn send(&mut self, give: impl FnOnce(&Capability<T>, &mut Vec<DataMessage>)) {
        let mut data_messages = self.node.borrow_mut().take_routed();
        if let Some(capability) = self.capability.as_ref().filter(|_| !data_messages.is_empty()) {
            give(capability, &mut data_messages);
        }
    }

    fn release_capability(&mut self) {
        if self.adapter.as_ref().is_none_or(|adapter| adapter.buffered_rows() == 0) {
            self.capability = None;
        }
    }
}
