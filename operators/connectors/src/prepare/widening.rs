//! Plans which of the table's columns must be widened, and rewrites the table before the run.

use std::collections::BTreeMap;

use arrow::datatypes::{DataType, Schema};
use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::schema::{self, same_name};
use differential_deltalake_delta::maintenance::widen;

use super::{JobPreparation, JobSetup};
use crate::files::plan::widened;
use crate::job::{Job, Observer};

impl JobPreparation {
    /// Rewrites the table, if columns are to be widened.
    pub fn widen(&mut self, observer: &dyn Observer) -> Result<()> {
        let wider = std::mem::take(&mut self.wider);
        for (name, data_type) in &wider {
            observer.note(&format!(
                "widening `{name}` to {}, which writes the table's files again",
                schema::type_name(data_type)
            ));
        }
        if wider.is_empty() { Ok(()) } else { widen::widen(&self.settings.sink, &wider) }
    }

    /// The types of a rebuilt view's columns that are text only because an input's column had no value yet.
    fn first_types(&self, jobs: &[Job], nth: usize, setup: &JobSetup) -> Result<Vec<(String, DataType)>> {
        let (Some(table), Some(peek), true) = (&self.table, &self.peek, setup.view.rebuilds) else {
            return Ok(Vec::new());
        };
        let (now, mut before) = (JobSetup { table: None, ..setup.clone() }, JobSetup { table: None, ..setup.clone() });
        for (input, (_, json)) in before.inputs.iter_mut().enumerate() {
            let texts = self.stream.untyped(&jobs[nth].reader(input).0)?.into_iter().map(|name| (name, DataType::Utf8));
            *json = schema::to_json(&Schema::new(widened(schema::from_json(json)?.fields(), &texts.collect())))?;
        }
        let is_inferred = peek.is_ours && self.settings.sink.schema.is_none() && before.inputs != now.inputs;
        let Some(Ok(before)) = is_inferred.then(|| before.build(jobs, nth, self.follow)) else { return Ok(Vec::new()) };
        let is_text = |name: &str| {
            schema::position(table, name).is_some_and(|at| table[at].data_type().is_string())
                && !peek.table_spec.partition_columns.iter().any(|own| same_name(own, name))
        };
        let now = now.build(jobs, nth, self.follow)?.schema;
        let results = before.schema.fields().iter().zip(now.fields());
        let typed = results.filter(|(old, new)| old.data_type().is_string() && old != new && is_text(new.name()));
        Ok(typed.map(|(_, new)| (new.name().to_lowercase(), new.data_type().clone())).collect())
    }

    /// Finds the table's columns that must be widened, once the inputs' types are known.
    pub(super) fn plan_widening(&mut self, jobs: &[Job], nth: usize, setup: &JobSetup) -> Result<()> {
        let of_inputs: BTreeMap<_, _> = self
            .files
            .iter()
            .flatten()
            .filter(|_| !jobs[nth].holds_state())
            .flat_map(|files| files.planner.widened.clone())
            .collect();
        self.wider.extend(self.first_types(jobs, nth, setup)?);
        let (Some(table), named) = (&self.table, &self.settings.files.widen) else { return Ok(()) };
        if jobs[nth].query.is_none() {
            self.wider.extend(of_inputs);
        } else if !named.is_empty() || !of_inputs.is_empty() {
            // A query with state widens its inputs unasked, so none of them counts as widened.
            let schemas = || self.files.iter().flatten().filter_map(|files| files.planner.schema.as_ref());
            let widens_input = !of_inputs.is_empty()
                || named.iter().any(|name| schemas().any(|input| schema::position(input.fields(), name).is_some()));
            let results = JobSetup { table: None, ..setup.clone() }.build(jobs, nth, self.follow)?.schema;
            for (result, old) in
                results.fields().iter().filter_map(|own| Some((own, &table[schema::position(table, own.name())?])))
            {
                let (new, is_named) = (result.data_type(), named.iter().any(|name| same_name(name, result.name())));
                let is_passed =
                    jobs[nth].source_of(result.name()).is_some_and(|name| of_inputs.contains_key(&name.to_lowercase()));
                let gains_decimals =
                    widens_input && old.data_type().is_integer() && new.is_numeric() && !new.is_integer();
                if new != old.data_type() && !new.is_null() && (is_named || is_passed || gains_decimals) {
                    self.wider.insert(result.name().to_lowercase(), new.clone());
                }
            }
        }
        self.wider.retain(|name, _| schema::position(table, name).is_some());
        self.table = Some(widened(table, &self.wider));
        Ok(())
    }
}
