//! The aggregate and window functions that a query may call, each as an expression over the few that operators compute.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion_common::{Column, DFSchema, Result, internal_err, plan_err};
use datafusion_expr::function::AccumulatorArgs;
use datafusion_expr::type_coercion::functions::fields_with_udf;
use datafusion_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, ExprSchemable, Signature, SortExpr, TypeSignature, Volatility,
    cast, lit,
};
use datafusion_functions_aggregate::{average, sum};
use differential_deltalake_expressions::functions::{COMOMENT, PERCENTILE, PERCENTILE_DISC, PRODUCT_ERROR};
use differential_deltalake_expressions::types::standard;

use crate::relation::{Call, Function};
use crate::syntax::planned_call;

const AGGREGATE_NAMES: &str = "any_value approx_count_distinct approx_percentile arg_max arg_min array_agg avg bool_and \
    bool_or collect_list collect_set corr count count_if covar_pop covar_samp every first \
    first_value group_concat grouping grouping_id last last_value list listagg max max_by mean \
    median min min_by percentile percentile_approx percentile_cont percentile_disc quantile_cont \
    quantile_disc std stddev stddev_pop stddev_samp string_agg sum var_pop var_samp variance";

pub fn aggregates() -> impl Iterator<Item = &'static str> {
    AGGREGATE_NAMES.split_whitespace()
}

pub fn is_aggregate(name: &str) -> bool {
    aggregates().any(|own| own == name)
}

/// The functions that need OVER.
pub const WINDOW_FUNCTIONS: [&str; 9] =
    ["cume_dist", "dense_rank", "lag", "lead", "nth_value", "ntile", "percent_rank", "rank", "row_number"];

/// The name under which the planner gets `nth_value`. It would not look for that one among the aggregates.
pub const NTH: &str = "nth";

/// A call as the query has it.
pub struct WrittenCall<'a> {
    pub name: &'a str,
    pub arguments: Vec<Expr>,
    pub is_distinct: bool,
    pub filter: Option<Expr>,
    pub order: Vec<SortExpr>,
    pub ignores_nulls: bool,
}

/// One thing that an operator computes for a call.
#[derive(Clone, PartialEq)]
pub struct Part {
    pub call: Call,
    /// Which rows count.
    pub condition: Option<Expr>,
    pub order: Vec<SortExpr>,
    /// A function that is applied to the result at once, with its other arguments. It spares a join a long list.
    pub then: Option<(&'static str, Vec<Expr>)>,
}

/// A value in the type in which `sum` or `avg` takes it.
fn summed(function: &AggregateUDF, value: &Expr, schema: &DFSchema) -> Result<Expr> {
    let own = standard(&value.get_type(schema)?);
    let taken = if own.is_null() {
        DataType::Float64
    } else {
        fields_with_udf(&[Field::new("", own.clone(), true).into()], function)?[0].data_type().clone()
    };
    Ok(if taken == own { value.clone() } else { cast(value.clone(), taken) })
}

impl Part {
    /// The type of the call's own result.
    pub fn call_type(&self, schema: &DFSchema) -> Result<DataType> {
        let argument = standard(&self.call.argument.get_type(schema)?);
        match self.call.function {
            Function::Count => Ok(DataType::Int64),
            Function::Sum => sum::sum_udaf().return_type(&[argument]),
            Function::Average => average::avg_udaf().return_type(&[argument]),
            Function::ExactSum => Ok(DataType::new_list(DataType::Float64, true)),
            Function::List => Ok(DataType::new_list(argument, true)),
            _ => Ok(argument),
        }
    }

    /// The part's value, given that of its call.
    pub fn finish(&self, result: Expr) -> Result<Expr> {
        let Some((name, others)) = &self.then else { return Ok(result) };
        planned_call(name, [result].into_iter().chain(others.iter().cloned()).collect())
    }

    pub fn data_type(&self, schema: &DFSchema) -> Result<DataType> {
        self.finish(placeholder(self.call_type(schema)?))?.get_type(schema)
    }

    /// The call, with null for the rows that do not count.
    pub fn filtered_call(&self) -> Result<Call> {
        let Some(condition) = self.condition.clone() else { return Ok(self.call.clone()) };
        Ok(Call { argument: when(condition, self.call.argument.clone())?, ..self.call.clone() })
    }
}

/// An expression that has a type, and no value.
fn placeholder(data_type: DataType) -> Expr {
    Expr::OuterReferenceColumn(Field::new("", data_type, true).into(), Column::from_name(""))
}

fn when(condition: Expr, value: Expr) -> Result<Expr> {
    planned_call("case", vec![condition, value])
}

fn double(value: &Expr) -> Expr {
    cast(value.clone(), DataType::Float64)
}

/// Builds the expression for one call. `add` has a part computed, and gives its value.
pub struct Expansion<'a> {
    pub call: &'a WrittenCall<'a>,
    pub schema: &'a DFSchema,
    pub add: &'a mut dyn FnMut(Part) -> Result<Expr>,
}

impl Expansion<'_> {
    fn part(&self, function: Function, argument: Expr, required: &[&Expr]) -> Part {
        let present = required.iter().map(|own| Expr::clone(own).is_not_null());
        let condition = self.call.filter.clone().into_iter().chain(present).reduce(Expr::and);
        let is_distinct = self.call.is_distinct && !function.is_min_or_max();
        Part { call: Call { function, argument, is_distinct }, condition, order: Vec::new(), then: None }
    }

    fn push(&mut self, part: Part) -> Result<Expr> {
        (self.add)(part)
    }

    fn plain(&mut self, function: Function, argument: Expr, required: &[&Expr]) -> Result<Expr> {
        self.push(self.part(function, argument, required))
    }

    pub fn expand(&mut self) -> Result<Expr> {
        use Function::*;
        let (WrittenCall { name, arguments, order, ignores_nulls, .. }, one) = (self.call, lit(1i64));
        match (*name, &arguments[..]) {
            ("count", []) => self.plain(Count, one, &[]),
            ("count", [value]) => self.plain(Count, value.clone(), &[]),
            ("count", all) => self.plain(Count, planned_call("struct", all.into())?, &Vec::from_iter(all)),
            ("approx_count_distinct", [value] | [value, _]) => {
                let part = self.part(Count, value.clone(), &[]);
                self.push(Part { call: Call { is_distinct: true, ..part.call }, ..part })
            }
            ("sum", [value]) => self.plain(Sum, summed(&sum::sum_udaf(), value, self.schema)?, &[]),
            ("avg" | "mean", [value]) => self.plain(Average, summed(&average::avg_udaf(), value, self.schema)?, &[]),
            ("any_value", [value]) if !order.is_empty() => self.pick(1, value, order.clone(), &[value]),
            ("min" | "any_value", [value]) => self.plain(Min, value.clone(), &[]),
            ("max", [value]) => self.plain(Max, value.clone(), &[]),
            ("count_if", [test]) => self.plain(Count, when(test.clone(), one)?, &[]),
            ("bool_and" | "every" | "bool_or", [test]) => {
                let (all, passed) =
                    (self.plain(Count, test.clone(), &[])?, self.plain(Count, when(test.clone(), one)?, &[])?);
                when(all.clone().gt(lit(0i64)), if *name == "bool_or" { passed.gt(lit(0i64)) } else { passed.eq(all) })
            }
            ("var_samp" | "variance", [x]) => self.covariance(x, x, 1),
            ("var_pop", [x]) => self.covariance(x, x, 0),
            ("stddev_samp" | "stddev" | "std", [x]) => planned_call("sqrt", vec![self.covariance(x, x, 1)?]),
            ("stddev_pop", [x]) => planned_call("sqrt", vec![self.covariance(x, x, 0)?]),
            ("covar_samp", [x, y]) => self.covariance(x, y, 1),
            ("covar_pop", [x, y]) => self.covariance(x, y, 0),
            ("corr", [x, y]) => {
                let mut spread = |own| planned_call("sqrt", vec![self.comoment(own, own, &[x, y])?.1]);
                let spreads = planned_call("*", vec![spread(x)?, spread(y)?])?;
                planned_call(
                    "/",
                    vec![self.comoment(x, y, &[x, y])?.1, planned_call("nullif", vec![spreads, lit(0.0)])?],
                )
            }
            ("min_by" | "max_by" | "arg_min" | "arg_max", [value, key]) => {
                let required = if name.starts_with("arg") { vec![value, key] } else { vec![key] };
                self.pick(1, value, vec![key.clone().sort(name.contains("min"), false)], &required)
            }
            ("first" | "last", [value, ..]) if arguments.len() <= 2 => {
                let ignores_nulls = *ignores_nulls || arguments.get(1) == Some(&lit(true));
                let required = if ignores_nulls { vec![value] } else { Vec::new() };
                self.pick(if *name == "first" { 1 } else { -1 }, value, order.clone(), &required)
            }
            ("median", [value]) => self.percentile(PERCENTILE, value, &lit(0.5)),
            ("percentile" | "percentile_cont" | "quantile_cont", [value, at]) => self.percentile(PERCENTILE, value, at),
            ("percentile_disc" | "quantile_disc" | "approx_percentile" | "percentile_approx", [value, at, ..]) => {
                self.percentile(PERCENTILE_DISC, value, at)
            }
            ("array_agg" | "list", [value]) => {
                let required = if *ignores_nulls { vec![value] } else { Vec::new() };
                self.push(self.list(value, value.clone(), &required)?)
            }
            ("collect_list" | "collect_set", [value]) => {
                let mut part = self.list(value, value.clone(), &[value])?;
                part.call.is_distinct |= *name == "collect_set";
                let empty = cast(planned_call("array", Vec::new())?, part.call_type(self.schema)?);
                planned_call("coalesce", vec![self.push(part)?, empty])
            }
            ("string_agg" | "group_concat" | "listagg", [value, separator @ ..]) if separator.len() <= 1 => {
                let separator =
                    separator.first().cloned().unwrap_or_else(|| lit(if *name == "listagg" { "" } else { "," }));
                let part = self.list(value, cast(value.clone(), DataType::Utf8), &[value])?;
                self.push(Part { then: Some(("array_to_string", vec![self.constant(&separator)?])), ..part })
            }
            _ => plan_err!("`{name}` cannot take {} arguments", arguments.len()),
        }
    }

    fn constant(&self, value: &Expr) -> Result<Expr> {
        if value.any_column_refs() {
            plan_err!("the last argument of `{}` must be a constant", self.call.name)
        } else {
            Ok(value.clone())
        }
    }

    fn pick(&mut self, position: i64, value: &Expr, order: Vec<SortExpr>, required: &[&Expr]) -> Result<Expr> {
        let part = self.part(Function::Nth(position), value.clone(), required);
        self.push(Part { order, call: Call { is_distinct: false, ..part.call }, ..part })
    }

    /// The list of `item`, which is made from `value`.
    fn list(&self, value: &Expr, item: Expr, required: &[&Expr]) -> Result<Part> {
        let mut order = self.call.order.clone();
        if self.call.is_distinct && order.iter().any(|own| own.expr != *value) {
            return plan_err!("`{}` with DISTINCT can be ordered only by its argument", self.call.name);
        } else if self.call.is_distinct && order.is_empty() {
            order.push(value.clone().sort(true, false));
        }
        Ok(Part { order, ..self.part(Function::List, item, required) })
    }

    fn percentile(&mut self, function: &'static str, value: &Expr, fraction: &Expr) -> Result<Expr> {
        let is_descending = self.call.order.first().is_some_and(|own| !own.asc && own.expr == *value);
        let then = Some((function, vec![self.constant(fraction)?, lit(is_descending)]));
        self.push(Part { then, ..self.part(Function::List, value.clone(), &[value]) })
    }

    /// The number of rows, and the sum of the products of the two values' distances from their means.
    fn comoment(&mut self, x: &Expr, y: &Expr, required: &[&Expr]) -> Result<(Expr, Expr)> {
        if self.call.is_distinct {
            return plan_err!(
                "`{}` cannot take DISTINCT, but it can read a subquery with SELECT DISTINCT",
                self.call.name
            );
        }
        let (both, count) = (vec![double(x), double(y)], self.plain(Function::Count, lit(1i64), required)?);
        let summed = [double(x), double(y), planned_call("*", both.clone())?, planned_call(PRODUCT_ERROR, both)?];
        let sums = summed.into_iter().map(|own| self.plain(Function::ExactSum, own, required));
        Ok((count.clone(), planned_call(COMOMENT, [Ok(count)].into_iter().chain(sums).collect::<Result<_>>()?)?))
    }

    /// `lost` is 1 for a sample, and 0 for a population.
    fn covariance(&mut self, x: &Expr, y: &Expr, lost: i64) -> Result<Expr> {
        let (count, comoment) = self.comoment(x, y, &[x, y][..if x == y { 1 } else { 2 }])?;
        let divisor = planned_call("-", vec![count.clone(), lit(lost)])?;
        when(count.gt(lit(lost)), planned_call("/", vec![comoment, divisor])?)
    }
}

/// The planner's view of a function: a name and a result type.
#[derive(Debug, PartialEq, Eq, Hash)]
struct PlannedAggregate {
    name: &'static str,
    signature: Signature,
}

pub fn find(name: &str) -> Option<Arc<AggregateUDF>> {
    let name = aggregates().chain(WINDOW_FUNCTIONS).chain([NTH]).find(|own| *own == name)?;
    let signature = Signature::one_of(vec![TypeSignature::Nullary, TypeSignature::VariadicAny], Volatility::Immutable);
    Some(Arc::new(PlannedAggregate { name, signature }.into()))
}

impl AggregateUDFImpl for PlannedAggregate {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match (self.name, arguments) {
            ("row_number" | "rank" | "dense_rank" | "ntile" | "grouping" | "grouping_id", _) => Ok(DataType::Int64),
            ("percent_rank" | "cume_dist", _) => Ok(DataType::Float64),
            ("lag" | "lead", [value, _, default]) => {
                differential_deltalake_expressions::types::common([value, default])
            }
            ("lag" | "lead" | NTH, [value, ..]) => Ok(standard(value)),
            (name, _) => {
                let (arguments, schema) = (arguments.iter().cloned().map(placeholder).collect(), &DFSchema::empty());
                let call = &WrittenCall {
                    name,
                    arguments,
                    is_distinct: false,
                    filter: None,
                    order: Vec::new(),
                    ignores_nulls: false,
                };
                Expansion { call, schema, add: &mut |part| part.data_type(schema).map(placeholder) }
                    .expand()?
                    .get_type(schema)
            }
        }
    }

    fn supports_null_handling_clause(&self) -> bool {
        ["first", "last", "array_agg", "any_value"].contains(&self.name)
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        internal_err!("the planner does not evaluate {}", self.name)
    }
}
