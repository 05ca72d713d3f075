//! Finds the input columns whose values meet in a group key, a join, a `DISTINCT` or a `UNION`, and those that a
//! filter compares with text.
//!
//! As numbers, the texts `1.1` and `1.10` would be equal there, so the readers of files watch those columns for such a
//! pair. A cast to a number says that they are meant to be equal, and ends a column's trail.

use arrow::datatypes::DataType;
use datafusion_common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion_common::{DFSchema, DataFusionError, Result, plan_err};
use datafusion_expr::{BinaryExpr, Distinct, Expr, ExprSchemable, LogicalPlan, Operator};
use differential_deltalake_connectors::{ComparedSet, InputColumn};

use crate::lineage::TEXT_FUNCTIONS;

/// The input columns whose values a column or an expression can have.
type Origins = Vec<InputColumn>;

/// Each set of columns whose values meet. The sets may overlap. `plan` must not have been rewritten.
pub fn compared_columns(plan: &LogicalPlan, inputs: &[&str]) -> Result<Vec<ComparedSet>> {
    let mut tracer = Tracer { inputs, sets: Vec::new(), with_texts: Vec::new() };
    tracer.trace(plan)?;
    let sets = tracer.sets.into_iter().map(|columns| ComparedSet { columns, texts: Vec::new() });
    Ok(sets.chain(tracer.with_texts).filter(|set| !set.columns.is_empty()).collect())
}

struct Tracer<'a> {
    inputs: &'a [&'a str],
    sets: Vec<Origins>,
    with_texts: Vec<ComparedSet>,
}

/// A schema, and the origins of each of its columns.
struct Scope<'a> {
    schema: &'a DFSchema,
    columns: &'a [Origins],
}

impl Scope<'_> {
    fn origins(&self, expr: &Expr) -> Origins {
        let (mut pending, mut found) = (vec![expr], Vec::new());
        while let Some(expr) = pending.pop() {
            match expr {
                Expr::Column(column) => found.extend(
                    self.schema
                        .maybe_index_of_column(column)
                        .and_then(|at| self.columns.get(at))
                        .into_iter()
                        .flatten()
                        .cloned(),
                ),
                Expr::Alias(alias) => pending.push(&alias.expr),
                Expr::Cast(cast) if cast.field.data_type().is_string() => pending.push(&cast.expr),
                // The arguments are any operand, pairs of a condition and a result, and any last result.
                Expr::ScalarFunction(call) if call.name().starts_with("case") => {
                    let branches = call.args.get(usize::from(call.name() == "case of")..).unwrap_or_default();
                    pending.extend(branches.chunks(2).filter_map(<[Expr]>::last));
                }
                Expr::ScalarFunction(call) => {
                    let passing = TEXT_FUNCTIONS
                        .iter()
                        .chain(&[("||", 2), ("substr", 1), ("value", 1)])
                        .find(|(name, _)| *name == call.name());
                    pending.extend(call.args.iter().take(passing.map_or(0, |(_, count)| *count)));
                }
                _ => {}
            }
        }
        found.sort();
        found.dedup();
        found
    }
}

/// Refuses to mix an input's fractional numbers with text, since one side would lose its spelling.
fn check_types<'a>(sides: impl Iterator<Item = (&'a DataType, &'a Origins)> + Clone, place: &str) -> Result<()> {
    let is_fractional = |(own, _): &(&DataType, _)| own.is_numeric() && !own.is_integer();
    match sides.clone().filter(is_fractional).find_map(|(_, origins)| origins.first()) {
        Some((_, name)) if sides.clone().any(|(own, _)| own.is_string()) => plan_err!(
            "{place} mixes text with the fractional numbers of `{name}`, so 1.1 would equal '1.10'; write \
             `CAST(… AS string)` on both sides to keep the two apart, or `CAST(… AS double)` to make them one"
        ),
        _ => Ok(()),
    }
}

impl Tracer<'_> {
    /// Returns the origins of each of the plan's columns.
    fn trace(&mut self, plan: &LogicalPlan) -> Result<Vec<Origins>> {
        let children = plan.inputs();
        let of_children = children.iter().map(|child| self.trace(child)).collect::<Result<Vec<_>>>()?;
        let columns = of_children.concat();
        let scope = Scope { schema: children.first().copied().unwrap_or(plan).schema(), columns: &columns };
        let mut columns = match plan {
            LogicalPlan::TableScan(scan) => {
                let input = self.inputs.iter().position(|name| *name == scan.table_name.table());
                plan.schema()
                    .fields()
                    .iter()
                    .map(|field| Vec::from_iter(input.map(|input| (input, field.name().to_lowercase()))))
                    .collect()
            }
            LogicalPlan::Projection(projection) => projection.expr.iter().map(|expr| scope.origins(expr)).collect(),
            LogicalPlan::Aggregate(aggregate) => {
                for call in &aggregate.aggr_expr {
                    call.apply(|expr| {
                        if let Expr::AggregateFunction(call) = expr
                            && call.params.distinct
                            && call.func.name() == "count"
                        {
                            self.sets.extend(call.params.args.iter().map(|argument| scope.origins(argument)));
                        }
                        Ok(TreeNodeRecursion::Continue)
                    })?;
                }
                let mut keys = Vec::<&Expr>::new();
                for key in &aggregate.group_expr {
                    // A repeated key is one column.
                    keys.extend((!keys.contains(&key)).then_some(key));
                }
                let keys: Vec<_> = keys.into_iter().map(|key| scope.origins(key)).collect();
                self.sets.extend(keys.clone());
                keys
            }
            LogicalPlan::Distinct(Distinct::All(_)) => {
                self.sets.extend(columns.clone());
                columns
            }
            LogicalPlan::Union(_) => {
                let column = |at: usize| {
                    let sides = children
                        .iter()
                        .zip(&of_children)
                        .map(|(child, own)| (child.schema().field(at).data_type(), &own[at]));
                    check_types(sides.clone(), "a UNION")?;
                    Ok::<_, DataFusionError>(sides.flat_map(|(_, origins)| origins.clone()).collect())
                };
                (0..plan.schema().fields().len()).map(column).collect::<Result<_>>()?
            }
            LogicalPlan::Join(join) => {
                let scope = Scope { schema: &join.schema, ..scope };
                for (left, right) in &join.on {
                    self.compare([left, right], &scope)?;
                }
                join.filter.iter().try_for_each(|condition| self.compare_in(condition, &scope, true))?;
                columns
            }
            LogicalPlan::Filter(filter) => {
                self.compare_in(&filter.predicate, &scope, matches!(*filter.input, LogicalPlan::Join(_)))?;
                columns
            }
            _ => columns,
        };
        columns.resize(plan.schema().fields().len(), Vec::new());
        Ok(columns)
    }

    /// Records the columns that a condition compares with text, and if it `joins`, those that it compares with each other.
    fn compare_in(&mut self, condition: &Expr, scope: &Scope, joins: bool) -> Result<()> {
        use Operator::{Eq, IsDistinctFrom, IsNotDistinctFrom, NotEq};
        condition.apply(|expr| {
            let (value, others): (&Expr, &[Expr]) = match expr {
                Expr::BinaryExpr(BinaryExpr { left, op: Eq | NotEq | IsDistinctFrom | IsNotDistinctFrom, right }) => {
                    (left, std::slice::from_ref(right))
                }
                Expr::InList(list) => (&list.expr, &list.list),
                _ => return Ok(TreeNodeRecursion::Continue),
            };
            let sides = || others.iter().chain([value]);
            let texts: Vec<_> = sides().filter_map(|side| Some(side.as_literal()?.try_as_str()??.to_owned())).collect();
            if !texts.is_empty() {
                self.with_texts
                    .push(ComparedSet { columns: sides().flat_map(|side| scope.origins(side)).collect(), texts });
            } else if joins {
                others.iter().try_for_each(|other| self.compare([value, other], scope))?;
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(())
    }

    /// Records the equality of a join, if it has a column on each side.
    fn compare(&mut self, sides: [&Expr; 2], scope: &Scope) -> Result<()> {
        let origins = sides.map(|side| scope.origins(side));
        if origins.iter().all(|own| !own.is_empty()) {
            let types = [sides[0].get_type(scope.schema)?, sides[1].get_type(scope.schema)?];
            check_types(types.iter().zip(&origins), "a join")?;
            self.sets.push(origins.concat());
        }
        Ok(())
    }
}
