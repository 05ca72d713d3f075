//! Gets a query's logical plan from DataFusion, and compiles it into plan nodes.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use datafusion_common::config::ConfigOptions;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{DFSchema, DataFusionError, ScalarValue, TableReference, plan_datafusion_err};
use datafusion_expr::expr::AggregateFunction;
use datafusion_expr::planner::{ContextProvider, ExprPlanner, TypePlanner};
use datafusion_expr::type_coercion::functions::fields_with_udf;
use datafusion_expr::{
    AggregateUDF, Expr, HigherOrderUDF, JoinType, LogicalPlan, LogicalPlanBuilder, ScalarUDF, TableSource, WindowUDF,
};
use differential_deltalake_connectors::is_text_column;
use differential_deltalake_core::error::{Error, Result, bail, error};
use sqlparser::ast::{self, VisitMut};

use crate::aggregate::{Aggregate, AggregateCall, SUM_OF_SECONDS};
use crate::audit::AGGREGATES;
use crate::join::Join;
use crate::number_texts::WantsText;
use crate::plan_node::PlanNode;
use crate::resolve::plan_query;
use crate::rewrite::{conditions, rewrite};
use crate::step::Step;
use crate::syntax::{SyntaxPlanner, SyntaxRewriter};
use differential_deltalake_expressions::bind::{bind, condition};
use differential_deltalake_expressions::casts::cast;
use differential_deltalake_expressions::comparison::comparable;
use differential_deltalake_expressions::expression::Expression;
use differential_deltalake_expressions::functions::{self, FUNCTIONS};
use differential_deltalake_expressions::types::INTERVAL;

/// An input's schema. DataFusion's own `LogicalTableSource` would claim to apply filters itself.
struct InputSource(SchemaRef);

impl TableSource for InputSource {
    fn schema(&self) -> SchemaRef {
        self.0.clone()
    }
}

struct Catalog<'a> {
    names: &'a [&'a str],
    inputs: &'a [SchemaRef],
    options: ConfigOptions,
    planners: Vec<Arc<dyn ExprPlanner>>,
}

impl Catalog<'_> {
    fn source(&self, name: &TableReference, has_texts: bool) -> Result<Arc<dyn TableSource>, DataFusionError> {
        let at = self
            .names
            .iter()
            .position(|own| *own == name.table())
            .ok_or_else(|| plan_datafusion_err!("there is no input `{name}`"))?;
        let fields = self.inputs[at].fields().iter().filter(|field| has_texts || !is_text_column(field.name()));
        let fields = fields.map(|field| Field::new(field.name().to_lowercase(), field.data_type().clone(), true));
        Ok(Arc::new(InputSource(Arc::new(Schema::new(fields.collect::<Fields>())))))
    }

    /// Gives a scan its input's text columns. They are hidden until the query's names and `*` have been resolved.
    fn with_text_columns(&self, node: LogicalPlan) -> Result<Transformed<LogicalPlan>, DataFusionError> {
        let LogicalPlan::TableScan(scan) = node else { return Ok(Transformed::no(node)) };
        let source = self.source(&scan.table_name, true)?;
        LogicalPlanBuilder::scan(scan.table_name, source, None)?.build().map(Transformed::yes)
    }
}

impl ContextProvider for Catalog<'_> {
    fn get_table_source(&self, name: TableReference) -> Result<Arc<dyn TableSource>, DataFusionError> {
        self.source(&name, false)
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
        let all = AGGREGATES.contains(&name).then(datafusion_functions_aggregate::all_default_aggregate_functions)?;
        all.into_iter().find(|function| function.name() == name)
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
        AGGREGATES.map(String::from).into()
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

fn planning_error(cause: DataFusionError) -> Error {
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

pub fn logical_plan(
    mut query: Box<ast::Query>,
    names: &[&str],
    inputs: &[SchemaRef],
    wants_text: WantsText,
) -> Result<LogicalPlan> {
    _ = VisitMut::visit(&mut query, &mut SyntaxRewriter);
    let mut options = ConfigOptions::default();
    let parser = &mut options.sql_parser;
    (parser.parse_float_as_decimal, parser.collect_spans, parser.map_string_types_to_utf8view) = (true, true, false);
    let planners: Vec<Arc<dyn ExprPlanner>> = vec![
        Arc::new(SyntaxPlanner),
        Arc::new(datafusion_functions::core::planner::CoreFunctionPlanner::default()),
        Arc::new(datafusion_functions_aggregate::planner::AggregateFunctionPlanner),
    ];
    let catalog = Catalog { names, inputs, options, planners };
    let plan = plan_query(&catalog, *query).and_then(|plan| plan.transform_up(|node| catalog.with_text_columns(node)));
    plan.and_then(|plan| rewrite(plan.data, wants_text)).map_err(planning_error)
}

/// The Arrow schema of a plan. Every column is nullable, because nullability matters only to the planner.
fn columns(schema: &DFSchema) -> SchemaRef {
    Arc::new(Schema::new(
        schema
            .fields()
            .iter()
            .map(|field| Field::new(field.name(), field.data_type().clone(), true))
            .collect::<Fields>(),
    ))
}

fn expressions<'a>(exprs: impl IntoIterator<Item = &'a Expr>, input: &DFSchema) -> Result<Vec<Expression>> {
    exprs.into_iter().map(|expr| bind(expr, input).map_err(planning_error)).collect()
}

/// One filter for each conjunct of `predicate`. A filter sees only the rows that passed the earlier ones.
fn filters(predicate: &Expr, input: &DFSchema) -> Result<Vec<Step>> {
    let parts = expressions(&conditions(predicate.clone(), input), input)?.into_iter();
    let parts = parts.filter(|part| part.as_literal() != Some(&true.into()));
    parts.map(|part| Ok(Step::Filter(condition(part).map_err(planning_error)?.into()))).collect()
}

/// Binds `exprs`, and casts each to the type of its column in `schema`.
fn bind_as(exprs: &[Expr], input: &DFSchema, schema: &Schema) -> Result<Vec<Expression>> {
    let values = expressions(exprs, input)?.into_iter().zip(schema.fields());
    values.map(|(value, field)| cast(value, field.data_type()).map_err(planning_error)).collect()
}

/// A step that gives `exprs` as the columns of `schema`.
fn project_as(exprs: &[Expr], input: &DFSchema, schema: SchemaRef) -> Result<Step> {
    Ok(Step::Project(bind_as(exprs, input, &schema)?.into_iter().map(Arc::new).collect(), schema))
}

/// A step that outputs `values` as unnamed columns, and the schema of those.
fn project(values: Vec<Expression>) -> (Step, SchemaRef) {
    let fields = values.iter().map(|value| Field::new("", value.data_type().clone(), true));
    let schema = Arc::new(Schema::new(fields.collect::<Fields>()));
    (Step::Project(values.into_iter().map(Arc::new).collect(), schema.clone()), schema)
}

/// An aggregate's argument. It is null for a row that the aggregate's FILTER drops.
fn aggregate_argument(call: &AggregateFunction, input: &DFSchema) -> Result<Expression, DataFusionError> {
    let argument = call.params.args.first();
    let value = bind(argument.ok_or_else(|| plan_datafusion_err!("{} has no argument", call.func.name()))?, input)?;
    let taken = fields_with_udf(&[Field::new("", value.data_type().clone(), true).into()], &*call.func)?;
    let taken = taken.first().map_or(value.data_type(), |field| field.data_type()).clone();
    let value = cast(value, &taken)?;
    let Some(filter) = &call.params.filter else { return Ok(value) };
    let null = Expression::literal(ScalarValue::try_from(&taken)?);
    Ok(Expression::case(false, vec![condition(bind(filter, input)?)?, value, null], taken))
}

fn literal_rows(rows: &[Vec<Expr>], schema: &SchemaRef) -> Option<RecordBatch> {
    let column = |(at, field): (usize, &Arc<Field>)| {
        let item = |row: &Vec<Expr>| {
            cast(bind(&row[at], &DFSchema::empty()).ok()?, field.data_type()).ok()?.as_literal().cloned()
        };
        ScalarValue::iter_to_array(rows.iter().map(item).collect::<Option<Vec<_>>>()?).ok()
    };
    RecordBatch::try_new(schema.clone(), schema.fields().iter().enumerate().map(column).collect::<Option<_>>()?).ok()
}

/// Compiles a logical plan. A scan refers to its input by the position in `names`.
pub fn compile(plan: &LogicalPlan, names: &[&str]) -> Result<PlanNode> {
    let (schema, step) =
        (columns(plan.schema()), |input: &LogicalPlan, step| Ok(PlanNode::Step(compile(input, names)?.into(), step)));
    match plan {
        LogicalPlan::TableScan(scan)
            if let Some(nth) = names.iter().position(|name| *name == scan.table_name.table()) =>
        {
            Ok(PlanNode::Scan(nth, schema))
        }
        LogicalPlan::SubqueryAlias(alias) => compile(&alias.input, names),
        LogicalPlan::EmptyRelation(empty) => {
            Ok(if empty.produce_one_row { PlanNode::Start } else { PlanNode::Union(Vec::new()) })
        }
        LogicalPlan::Values(values) if let Some(rows) = literal_rows(&values.values, &schema) => {
            Ok(PlanNode::Rows(rows))
        }
        // An item could not be folded into a literal. If it fails, it does so when the query runs.
        LogicalPlan::Values(values) => {
            let row = |row: &Vec<Expr>| {
                Ok(PlanNode::Step(PlanNode::Start.into(), project_as(row, &DFSchema::empty(), schema.clone())?))
            };
            values.values.iter().map(row).collect::<Result<_>>().map(PlanNode::Union)
        }
        LogicalPlan::Filter(filter) => {
            let steps = filters(&filter.predicate, filter.input.schema())?.into_iter();
            Ok(steps.fold(compile(&filter.input, names)?, |node, step| PlanNode::Step(node.into(), step)))
        }
        LogicalPlan::Projection(projection) => {
            step(&projection.input, project_as(&projection.expr, projection.input.schema(), schema)?)
        }
        LogicalPlan::Union(union) => {
            union.inputs.iter().map(|input| compile(input, names)).collect::<Result<_>>().map(PlanNode::Union)
        }
        LogicalPlan::Join(join)
            if matches!(join.join_type, JoinType::Inner | JoinType::Left | JoinType::Right | JoinType::Full) =>
        {
            let mut keys = [Vec::new(), Vec::new()];
            for (left, right) in &join.on {
                let pair = [bind(left, join.left.schema()), bind(right, join.right.schema())];
                let pair = pair.into_iter().collect::<Result<_, _>>().and_then(comparable).map_err(planning_error)?;
                for (keys, key) in keys.iter_mut().zip(pair) {
                    keys.push(key);
                }
            }
            let side = |input: &LogicalPlan, mut values: Vec<Expression>| {
                let own = input.schema().fields().iter().enumerate();
                values.extend(own.map(|(at, field)| Expression::column(at, field.data_type().clone())));
                project(values)
            };
            let [left, right] = keys;
            let ((left, of_left), (right, _)) = (side(&join.left, left), side(&join.right, right));
            let (keys, of_left) = of_left.fields().split_at(join.on.len());
            let keeps =
                [JoinType::Left, JoinType::Right].map(|outer| [outer, JoinType::Full].contains(&join.join_type));
            let filter = join.filter.as_ref().map_or(Ok(Vec::new()), |filter| filters(filter, &join.schema))?;
            let nulls_match = join.null_equality == datafusion_common::NullEquality::NullEqualsNull;
            Ok(PlanNode::Join(
                [compile(&join.left, names)?, compile(&join.right, names)?].into(),
                Join::new([left, right], keys, of_left.len(), schema, (filter, keeps, nulls_match))?,
            ))
        }
        LogicalPlan::Aggregate(aggregate) => compile_aggregate(aggregate, schema, names),
        other => bail!(
            Options,
            "{} is not supported; write the query without it",
            other.display().to_string().split(':').next().unwrap_or_default()
        ),
    }
}

fn compile_aggregate(aggregate: &datafusion_expr::Aggregate, schema: SchemaRef, names: &[&str]) -> Result<PlanNode> {
    let input = aggregate.input.schema();
    let (mut values, mut functions) = (bind_as(&aggregate.group_expr, input, &schema)?, Vec::new());
    for expr in &aggregate.aggr_expr {
        let Expr::AggregateFunction(call) = expr.clone().unalias_nested().data else {
            bail!(Options, "the aggregate {expr} is not supported; use another")
        };
        values.push(aggregate_argument(&call, input).map_err(planning_error)?);
        functions.push(AggregateCall::new(call.func.name(), call.params.distinct));
    }
    // Equal intervals can be written differently, as `50 hours` and `2 days 2 hours` are. A group shows a key as one of
    // its own rows has it, which an extra `min` finds.
    let (mut fields, mut shown) = (schema.fields().to_vec(), Vec::from_iter(0..schema.fields().len()));
    for (at, key) in
        aggregate.group_expr.iter().enumerate().filter(|(at, _)| *schema.field(*at).data_type() == INTERVAL)
    {
        values.push(bind(key, input).map_err(planning_error)?);
        functions.push(AggregateCall::new("min", false));
        shown[at] = fields.len();
        fields.push(fields[at].clone());
    }
    let has_interval_key = fields.len() > shown.len();
    let (arguments, argument_schema) = project(values);
    let node = PlanNode::Aggregate(
        PlanNode::Step(compile(&aggregate.input, names)?.into(), arguments).into(),
        Aggregate::new(&argument_schema, functions, Arc::new(Schema::new(fields)))?,
    );
    if !has_interval_key {
        return Ok(node);
    }
    let columns = shown.into_iter().zip(schema.fields());
    let columns = columns.map(|(at, field)| Arc::new(Expression::column(at, field.data_type().clone()))).collect();
    Ok(PlanNode::Step(node.into(), Step::Project(columns, schema)))
}
