//! GROUP BY, with its grouping sets.

use std::collections::BTreeSet;

use arrow::datatypes::FieldRef;
use datafusion_common::{Result, ScalarValue, plan_datafusion_err, plan_err};
use datafusion_expr::expr::{AggregateFunction, NullTreatment};
use datafusion_expr::utils::grouping_set_to_exprlist;
use datafusion_expr::{Aggregate, Expr, ExprSchemable, GroupingSet, LogicalPlan, SortExpr, lit};

use super::aggregates::{Expansion, Part, WrittenCall};
use super::{Scope, Table, Translator, labels};
use crate::relation::{
    Function, JoinKind, Named, Operator, Partitions, Relation, Window, WindowCall, column, not_distinct,
};

const MAX_GROUPING_SETS: usize = 256;

/// The keys of each grouping set, or `None` for a plain GROUP BY.
fn grouping_sets(keys: &[Expr]) -> Result<Option<Vec<Vec<&Expr>>>> {
    let [Expr::GroupingSet(sets)] = keys else { return Ok(None) };
    let sets: Vec<Vec<_>> = match sets {
        GroupingSet::Rollup(keys) => (0..=keys.len()).map(|count| keys[..count].iter().collect()).collect(),
        GroupingSet::Cube(keys) => {
            let subset = |bits: usize| keys.iter().enumerate().filter(move |(at, _)| *at < 16 && bits >> at & 1 == 1);
            (0..1 << keys.len().min(9)).map(|bits| subset(bits).map(|(_, key)| key).collect()).collect()
        }
        GroupingSet::GroupingSets(sets) => sets.iter().map(|set| set.iter().collect()).collect(),
    };
    if sets.len() > MAX_GROUPING_SETS {
        return plan_err!("it has more than {MAX_GROUPING_SETS} grouping sets");
    }
    Ok(Some(sets))
}

/// The value of `grouping(arguments)` for the rows of a set: a bit for each argument that the set lacks.
fn grouping_bits(call: &WrittenCall, keys: &[Expr], is_in_set: &[bool]) -> Result<Expr> {
    let arguments = if call.arguments.is_empty() { keys } else { &call.arguments };
    let add_bit = |bits: i64, argument: &Expr| {
        let at = keys.iter().position(|key| key == argument).filter(|_| arguments.len() < 64);
        let at = at.ok_or_else(|| plan_datafusion_err!("`grouping` takes up to 63 keys of the GROUP BY"))?;
        Ok(bits << 1 | i64::from(!is_in_set[at]))
    };
    arguments.iter().try_fold(0, add_bit).map(lit)
}

impl Translator<'_> {
    pub(super) fn aggregate(&mut self, aggregate: &Aggregate, plan: &LogicalPlan) -> Result<Table> {
        let mut input = self.table(&aggregate.input)?;
        let (scope, rows) = (input.scope(&aggregate.input), &mut input.relation);
        let written = grouping_set_to_exprlist(&aggregate.group_expr)?;
        let keys = written.iter().map(|key| self.expression(key, &scope, rows)).collect::<Result<Vec<_>>>()?;
        let functions: Vec<_> = aggregate.aggr_expr.iter().map(|own| own.clone().unalias_nested().data).collect();
        let calls = functions.iter().map(|own| self.written_call(own, &scope, rows)).collect::<Result<Vec<_>>>()?;
        let Some(sets) = grouping_sets(&aggregate.group_expr)? else {
            return self.grouping_set(input, &keys, &vec![true; keys.len()], &calls, labels(plan).collect());
        };
        // DataFusion's column after the keys tells the sets apart. No query reads it.
        let mut names: Vec<_> = labels(plan).collect();
        names.remove(keys.len());
        let (rows, mut sides) = (self.share(input.relation.take()), Vec::new());
        for set in sets {
            let is_in_set: Vec<_> = written.iter().map(|key| set.contains(key)).collect();
            let input = Table { relation: self.copy(&rows)?, ..input.clone() };
            sides.push(self.grouping_set(input, &keys, &is_in_set, &calls, names.clone())?);
        }
        let mut table = Table::of(self.union(sides, names.into_iter())?);
        table.columns.splice(keys.len()..keys.len(), self.compute(&mut table.relation, [(lit(0i64), "set")])?);
        Ok(table)
    }

    fn written_call<'e>(&mut self, call: &'e Expr, scope: &Scope, rows: &mut Relation) -> Result<WrittenCall<'e>> {
        let Expr::AggregateFunction(AggregateFunction { func, params }) = call else {
            return plan_err!("the aggregate {call} is not supported");
        };
        if params.args.iter().any(Expr::contains_outer) && !params.args.iter().any(Expr::any_column_refs) {
            return plan_err!(
                "a subquery's `{}` has only columns of the outer query, so compute it there",
                func.name()
            );
        }
        Ok(WrittenCall {
            name: func.name(),
            arguments: self.expressions(&params.args, scope, rows)?,
            is_distinct: params.distinct,
            filter: params.filter.as_ref().map(|own| self.expression(own, scope, rows)).transpose()?,
            order: self.order(&params.order_by, scope, rows)?,
            ignores_nulls: params.null_treatment == Some(NullTreatment::IgnoreNulls),
        })
    }

    /// The groups of one set. The result has all `keys`, with null for those outside the set, and then the `calls`.
    fn grouping_set(
        &mut self,
        input: Table,
        keys: &[Expr],
        is_in_set: &[bool],
        calls: &[WrittenCall],
        names: Vec<&str>,
    ) -> Result<Table> {
        let (schema, mut own_keys, mut parts, mut values) =
            (&input.relation.schema()?, Vec::new(), Vec::new(), Vec::new());
        for ((key, is_in_set), name) in keys.iter().zip(is_in_set).zip(&names) {
            let field = self.names.field(name, &key.get_type(schema)?);
            values.push(if *is_in_set { column(&field) } else { lit(ScalarValue::try_from(field.data_type())?) });
            own_keys.extend(is_in_set.then(|| (field, key.clone())));
        }
        for call in calls {
            let add = &mut |part| self.add_part(&mut parts, part, call.name, &input.order, schema);
            values.push(match call.name {
                "grouping" | "grouping_id" => grouping_bits(call, keys, is_in_set)?,
                _ => Expansion { call, schema, add }.expand()?,
            });
        }
        let mut groups = self.groups(input.relation, own_keys, parts)?;
        let columns = self.compute(&mut groups, values.into_iter().zip(names))?;
        Ok(Table::new(groups, columns))
    }

    /// Adds a part unless `parts` has it, and gives its column. One that needs an order and has none takes `order`.
    pub(super) fn add_part(
        &self,
        parts: &mut Vec<Named<Part>>,
        mut part: Part,
        name: &str,
        order: &[SortExpr],
        schema: &datafusion_common::DFSchema,
    ) -> Result<Expr> {
        if part.order.is_empty() && !part.call.is_distinct {
            match part.call.function {
                Function::Nth(_) if order.is_empty() => {
                    return plan_err!(
                        "a group's rows have no order, so write `{name}(value ORDER BY …)`, or use `any_value`"
                    );
                }
                Function::Nth(_) | Function::List => part.order = order.into(),
                _ => {}
            }
        }
        if let Function::Nth(-1) = part.call.function {
            (part.call.function, part.order) = (Function::Nth(1), part.order.iter().map(SortExpr::reverse).collect());
        }
        if !parts.iter().any(|(_, own)| *own == part) {
            parts.push((self.names.field(name, &part.data_type(schema)?), part.clone()));
        }
        Ok(parts.iter().find(|(_, own)| *own == part).map(|(field, _)| column(field)).unwrap_or_default())
    }

    /// A row for each group, with the columns of `keys` and of `parts`.
    ///
    /// An aggregate computes the parts that it can. Those that need sorted rows are computed apart, and joined to it.
    pub(super) fn groups(
        &mut self,
        rows: Relation,
        keys: Vec<Named<Expr>>,
        mut parts: Vec<Named<Part>>,
    ) -> Result<Relation> {
        let needs_rows = |(_, part): &mut Named<Part>| matches!(part.call.function, Function::List | Function::Nth(_));
        let mut sorted: Vec<_> = parts.extract_if(.., needs_rows).collect();
        let calls =
            parts.iter().map(|(field, part)| Ok((field.clone(), part.filtered_call()?))).collect::<Result<_>>()?;
        let aggregate = Operator::Aggregate { keys: keys.clone(), calls };
        if sorted.is_empty() {
            return Ok(rows.then(aggregate));
        }
        // So that two lists of one group, or two values that are picked from it, belong to the same rows.
        let arguments = sorted.iter().map(|(_, part)| part.call.argument.column_refs());
        let read = arguments.flat_map(BTreeSet::from_iter).cloned().map(Expr::Column);
        let (rows, ties) = (self.share(rows), Vec::from_iter(read));
        let mut groups = self.copy(&rows)?.then(aggregate);
        while let Some((_, first)) = sorted.first().cloned() {
            let is_alike = |(_, own): &mut Named<Part>| {
                let is_same_kind = own.call.function == first.call.function && own.condition == first.condition;
                let has_distinct = own.call.is_distinct || first.call.is_distinct;
                is_same_kind && own.order == first.order && (!has_distinct || own.call == first.call)
            };
            let own_keys: Vec<_> = keys.iter().map(|(field, key)| (self.names.like(field), key.clone())).collect();
            let equalities =
                keys.iter().zip(&own_keys).map(|((a, _), (b, _))| not_distinct(column(a), column(b))).collect();
            let rows = self.copy(&rows)?.filter(first.condition.clone().into_iter().collect());
            let side = self.sorted_parts(rows, ties.clone(), own_keys, sorted.extract_if(.., is_alike).collect())?;
            groups = groups.join(side, JoinKind::Left, equalities);
        }
        Ok(groups)
    }

    /// Computes parts that have the same function and order, for each group that has rows.
    fn sorted_parts(
        &self,
        mut rows: Relation,
        mut ties: Vec<Expr>,
        mut keys: Vec<Named<Expr>>,
        mut parts: Vec<Named<Part>>,
    ) -> Result<Relation> {
        let Part { call, mut order, .. } = parts[0].1.clone();
        if call.is_distinct {
            ties.clear();
            let (schema, mut distinct) = (rows.schema()?, Vec::new());
            let values = keys.iter_mut().map(|(_, key)| key).chain(order.iter_mut().map(|own| &mut own.expr));
            for value in values.chain(parts.iter_mut().map(|(_, part)| &mut part.call.argument)) {
                let field = self.names.field("value", &value.get_type(&schema)?);
                distinct.push((field.clone(), std::mem::replace(value, column(&field))));
            }
            rows = rows.then(Operator::Aggregate { keys: distinct, calls: Vec::new() });
        }
        let partitions = Partitions { keys: keys.iter().map(|(_, key)| key.clone()).collect(), order, ties };
        if call.function != Function::List {
            keys.extend(parts.into_iter().map(|(field, part)| (field, part.call.argument)));
            return Ok(self.ranked(rows, partitions, 0, Some(1)).then(Operator::Project(keys)));
        }
        let (schema, mut calls) = (rows.schema()?, Vec::new());
        for (field, part) in parts {
            let list: FieldRef = self.names.field("list", &part.call_type(&schema)?);
            keys.push((field, part.finish(column(&list))?));
            calls.push((list, WindowCall::whole(Function::List, part.call.argument)));
        }
        Ok(rows.then(Operator::Window(Window { partitions, calls, is_first_only: true })).then(Operator::Project(keys)))
    }
}
