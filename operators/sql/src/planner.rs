//! Gets a query's logical plan from DataFusion, and turns it into optimized relations.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use datafusion_common::config::ConfigOptions;
use datafusion_common::{DataFusionError, TableReference, plan_datafusion_err};
use datafusion_expr::planner::{ContextProvider, ExprPlanner, TypePlanner};
use datafusion_expr::{AggregateUDF, HigherOrderUDF, ScalarUDF, TableSource, WindowUDF};
use differential_deltalake_connectors::is_text_column;
use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_expressions::functions::{self, FUNCTIONS};
use sqlparser::ast::{self, VisitMut};

use crate::aggregate::SUM_OF_SECONDS;
use crate::clauses::ClauseRewriter;
use crate::number_texts::carry_texts;
use crate::optimize::optimize;
use crate::relation::{Names, RelationalPlan};
use crate::resolve::plan_query;
use crate::syntax::{SyntaxPlanner, SyntaxRewriter};
use crate::translate::{aggregates, translate};

/// An input's schema. DataFusion's own `LogicalTableSource` would claim to apply filters itself.
struct InputSource(SchemaRef);

impl TableSource for InputSource {
    fn schema(&self) -> SchemaRef {
        self.0.clone()
    }
}

struct Catalog<'a> {
    inputs: &'a [(&'a str, SchemaRef)],
    options: ConfigOptions,
    planners: Vec<Arc<dyn ExprPlanner>>,
}

impl ContextProvider for Catalog<'_> {
    fn get_table_source(&self, name: TableReference) -> Result<Arc<dyn TableSource>, DataFusionError> {
        let input = self.inputs.iter().find(|(own, _)| *own == name.table());
        let (_, input) = input.ok_or_else(|| plan_datafusion_err!("there is no input `{name}`"))?;
        let fields = input.fields().iter().filter(|field| !is_text_column(field.name()));
        let fields = fields.map(|field| Field::new(field.name().to_lowercase(), field.data_type().clone(), true));
        Ok(Arc::new(InputSource(Arc::new(Schema::new(fields.collect::<Fields>())))))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.planners
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(SyntaxPlanner))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        functions::find(name).map(|function| Arc::new(function.into()))
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        aggregates::find(name)
    }

    fn get_higher_order_meta(&self, _: &str) -> Option<Arc<HigherOrderUDF>> {
        None
    }

    fn get_window_meta(&self, _: &str) -> Option<Arc<WindowUDF>> {
        None
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        &self.options
    }

    fn udf_names(&self) -> Vec<String> {
        FUNCTIONS.keys().map(ToString::to_string).collect()
    }

    fn udaf_names(&self) -> Vec<String> {
        aggregates::aggregates().map(String::from).collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udwf_names(&self) -> Vec<String> {
        Vec::new()
    }
}

/// DataFusion prints syntax that it does not support as a Rust value. This keeps only the name of that value.
fn without_syntax_tree(message: &str) -> String {
    let prints_tree = message.contains(" { ") || message.contains("Span(");
    match message.split_once(": ") {
        Some(("Unsupported ast node in sqltorel", tree)) => {
            format!("the syntax {} is not supported", tree.split([' ', '(']).next().unwrap_or_default())
        }
        Some((cause, _)) if prints_tree && cause.contains("upported") => cause.into(),
        _ => message.into(),
    }
}

pub fn planning_error(cause: DataFusionError) -> Error {
    let at = cause
        .diagnostic()
        .and_then(|diagnostic| diagnostic.span)
        .map(|span| format!("at line {}, column {}, ", span.start.line, span.start.column));
    let message = cause.find_root().message().replace("Internal error: ", "");
    // It may go on to list every signature of a function.
    let message = match (message.split_once(" failed to match any signature"), message.split_once("but received ")) {
        (Some((function, _)), Some((_, received))) => {
            format!(
                "{function} cannot take {}, which needs a CAST",
                received.split(" (DataType").next().unwrap_or_default()
            )
        }
        _ => message.split("Candidate functions:").next().unwrap_or_default().into(),
    };
    let message = message.split_whitespace().take(60).collect::<Vec<_>>().join(" ");
    let message = without_syntax_tree(&message);
    if message.starts_with("Function 'avg'") && message.contains("Interval") {
        return error!(Options, "avg is not supported on an interval; {SUM_OF_SECONDS}");
    }
    error!(
        Options,
        "{}the query cannot be planned: {}; correct it",
        at.unwrap_or_default(),
        message.split(" This issue was likely").next().unwrap_or_default().trim_end_matches('.')
    )
}

/// Returns the plan and the names of its results. `wants_text` says whether a result is to be stored as text, given its
/// position, its name, and whether it is a fractional number.
pub fn plan(
    mut query: Box<ast::Query>,
    inputs: &[(&str, SchemaRef)],
    input_bytes: &[u64],
    wants_text: impl Fn(usize, &str, bool) -> bool,
) -> Result<(RelationalPlan, Vec<String>)> {
    let mut options = ConfigOptions::default();
    let parser = &mut options.sql_parser;
    (parser.parse_float_as_decimal, parser.collect_spans, parser.map_string_types_to_utf8view) = (true, true, false);
    (parser.default_null_ordering, parser.enable_subquery_sort_elimination) = ("nulls_last".into(), false);
    let planners: Vec<Arc<dyn ExprPlanner>> =
        vec![Arc::new(SyntaxPlanner), Arc::new(datafusion_functions::core::planner::CoreFunctionPlanner::default())];
    let plan = || {
        VisitMut::visit(&mut query, &mut ClauseRewriter::default()).break_value().map_or(Ok(()), Err)?;
        _ = VisitMut::visit(&mut query, &mut SyntaxRewriter);
        let (logical, names) = (plan_query(&Catalog { inputs, options, planners }, *query)?, Names::default());
        let results: Vec<_> = logical.schema().fields().iter().map(|field| field.name().clone()).collect();
        let wants_text = |at: usize, is_fractional| wants_text(at, &results[at], is_fractional);
        let plan = carry_texts(translate(&logical, inputs, &names)?, inputs, &names, &wants_text)?;
        Ok((optimize(plan, input_bytes)?, results))
    };
    plan().map_err(planning_error)
}
