//! Joins a relation with a subquery that uses its columns.
//!
//! Usually the subquery only compares them in its WHERE, and those conditions become the join's. Otherwise it is computed
//! for the *domain*, which is all distinct values of those columns, as in Neumann and Kemper's "Unnesting Arbitrary Queries".

use arrow::datatypes::FieldRef;
use datafusion_common::{Result, internal_err};
use datafusion_expr::{Expr, ExprSchemable, lit};

use super::Translator;
use crate::relation::{
    Call, Function, JoinKind, Named, Operator, Relation, as_equality, cannot_fail, column, not_distinct, passed,
    replace, shown, substitute,
};
use crate::syntax::planned_call;

/// The most layers of computed columns that are moved from above a subquery's aggregate to above the join.
const MAX_LAYERS: usize = 3;

/// Makes ordinary columns of the references to `fields`.
fn localize(expr: Expr, fields: &[FieldRef]) -> Expr {
    replace(expr, |node| match node {
        Expr::OuterReferenceColumn(field, _) if fields.contains(field) => Some(column(field)),
        _ => None,
    })
}

fn localize_operator(operator: &mut Operator, fields: &[FieldRef]) {
    for expr in operator.expressions_mut() {
        *expr = localize(std::mem::take(expr), fields);
    }
}

/// The columns of `outer` that `inner` uses.
fn used_columns(inner: &Relation, outer: &[FieldRef]) -> Vec<FieldRef> {
    let used = inner.outer_columns();
    outer.iter().filter(|field| used.contains(field.name())).cloned().collect()
}

/// Takes the conditions that use outer columns out of a relation. Gives `None` if something else uses them, or could fail
/// on the rows that those conditions would have dropped.
fn pull_up(relation: &Relation, pulled: &mut Vec<Expr>) -> Option<Relation> {
    if relation.outer_columns().is_empty() {
        return Some(relation.clone());
    }
    let (mut operator, schema) = (relation.operator.clone(), relation.input_schema().ok()?);
    match &mut operator {
        Operator::Filter(conditions) | Operator::Join(JoinKind::Inner, conditions) => {
            pulled.extend(conditions.extract_if(.., |own| own.contains_outer()));
        }
        Operator::Extend(_) => {}
        Operator::Join(kind, _) if *kind != JoinKind::Full && relation.inputs[1].outer_columns().is_empty() => {}
        _ => return None,
    }
    if !operator.expressions().iter().all(|expr| cannot_fail(expr, &schema)) {
        return None;
    }
    let inputs = relation.inputs.iter().map(|input| pull_up(input, pulled)).collect::<Option<_>>()?;
    Some(Relation::new(operator, inputs))
}

/// A call's value where its group has no rows, and so a left join has given null.
fn or_default((field, call): &Named<Call>) -> Result<Named<Expr>> {
    let is_count = call.function == Function::Count;
    Ok((
        field.clone(),
        if is_count { planned_call("coalesce", vec![column(field), lit(0i64)])? } else { column(field) },
    ))
}

/// Puts `outer` in the place of the one row from which `inner` computes and unnests.
fn graft(mut inner: Relation, outer: Relation) -> Relation {
    let Some(input) = inner.inputs.pop() else { return outer };
    localize_operator(&mut inner.operator, &outer.fields);
    graft(input, outer).then(inner.operator)
}

impl Translator<'_> {
    /// Joins each row of `outer` with the rows that `inner` has for it.
    pub(super) fn apply(
        &mut self,
        outer: Relation,
        mut inner: Relation,
        kind: JoinKind,
        mut conditions: Vec<Expr>,
    ) -> Result<Relation> {
        let is_of_one_row =
            |node: &Relation| matches!(node.operator, Operator::Start | Operator::Extend(_) | Operator::Unnest { .. });
        let is_only_unnest = inner.nodes().count() == 2;
        if conditions.iter().all(|own| *own == lit(true)) && inner.nodes().all(is_of_one_row) {
            match (&kind, &mut inner.operator) {
                (JoinKind::Inner, _) => return Ok(graft(inner, outer)),
                (JoinKind::Left, Operator::Unnest { keeps_empty, .. }) if is_only_unnest => {
                    *keeps_empty = true;
                    return Ok(graft(inner, outer));
                }
                _ => {}
            }
        }
        let (used, mut pulled) = (used_columns(&inner, &outer.fields), Vec::new());
        if used.is_empty() {
            return Ok(outer.join(inner, kind, conditions));
        } else if let Some(inner) = pull_up(&inner, &mut pulled) {
            conditions.splice(..0, pulled.into_iter().rev().map(|own| localize(own, &used)));
            return Ok(outer.join(inner, kind, conditions));
        }
        let outer = self.share(outer);
        let domain =
            self.copy(&outer)?.then(Operator::Aggregate { keys: used.iter().map(passed).collect(), calls: Vec::new() });
        let domain = self.share(domain);
        let inner = self.for_domain(inner, &domain)?;
        let (inner, _, equalities) = self.renamed(inner, &used);
        Ok(outer.join(inner, kind, [equalities, conditions].concat()))
    }

    /// Joins `relation` with a subquery that has at most one row for each of its rows, and gives `value` over the result.
    pub(super) fn scalar(&mut self, relation: &mut Relation, inner: Relation, value: Expr) -> Result<Expr> {
        if let Some((groups, conditions, value)) = self.as_groups(&inner, &value, &relation.fields)? {
            *relation = relation.take().join(groups, JoinKind::Left, conditions);
            return Ok(value);
        }
        *relation = self.apply(relation.take(), inner, JoinKind::Left, Vec::new())?;
        Ok(value)
    }

    /// If a subquery aggregates the rows that have some outer values, gives the groups by those values, the conditions
    /// that find a row's group, and `value` over the two.
    fn as_groups(
        &self,
        mut inner: &Relation,
        value: &Expr,
        outer: &[FieldRef],
    ) -> Result<Option<(Relation, Vec<Expr>, Expr)>> {
        let (used, mut value, mut pulled) = (used_columns(inner, outer), value.clone(), Vec::new());
        for _ in 0..MAX_LAYERS {
            let Operator::Extend(values) = &inner.operator else { break };
            (value, inner) = (substitute(value, values), &inner.inputs[0]);
        }
        let Operator::Aggregate { keys, calls } = &inner.operator else { return Ok(None) };
        let Some(rows) = pull_up(&inner.inputs[0], &mut pulled) else { return Ok(None) };
        let schema = rows.schema()?;
        if used.is_empty() || !keys.is_empty() || !calls.iter().all(|(_, call)| cannot_fail(&call.argument, &schema)) {
            return Ok(None);
        }
        let (mut keys, mut conditions) = (Vec::new(), Vec::new());
        for condition in pulled {
            let Some((mut sides, nulls_match)) = as_equality(&condition) else { return Ok(None) };
            sides.sort_by_key(|side| side.contains_outer());
            let (own, other) = (sides[0].get_type(&schema)?, sides[1].get_type(&schema)?);
            // A cast for the comparison could make two groups equal.
            let is_exact = own == other || (own.is_integer() && other.is_integer());
            if !is_exact || !cannot_fail(sides[0], &schema) || sides[1].any_column_refs() {
                return Ok(None);
            }
            let field = self.names.field(sides[0].try_as_col().map_or("key", |own| shown(&own.name)), &own);
            let (key, other) = (column(&field), localize(sides[1].clone(), &used));
            conditions.push(if nulls_match { not_distinct(other, key) } else { other.eq(key) });
            keys.push((field, sides[0].clone()));
        }
        let value = substitute(localize(value, &used), &calls.iter().map(or_default).collect::<Result<Vec<_>>>()?);
        Ok(Some((rows.then(Operator::Aggregate { keys, calls: calls.clone() }), conditions, value)))
    }

    /// Gives some columns new names. Returns those too, and the conditions that match them with the old ones.
    fn renamed(&self, relation: Relation, old: &[FieldRef]) -> (Relation, Vec<FieldRef>, Vec<Expr>) {
        let new: Vec<_> = old.iter().map(|own| self.names.like(own)).collect();
        let others = relation.fields.iter().filter(|own| !old.contains(own)).map(passed);
        let values = others.chain(new.iter().cloned().zip(old.iter().map(column))).collect();
        let equalities = old.iter().zip(&new).map(|(old, new)| not_distinct(column(old), column(new))).collect();
        (relation.then(Operator::Project(values)), new, equalities)
    }

    /// Computes `inner` for every row of `domain`, whose columns it gains.
    fn for_domain(&mut self, inner: Relation, domain: &Relation) -> Result<Relation> {
        let fields = &domain.fields[..];
        if used_columns(&inner, fields).is_empty() {
            return Ok(self.copy(domain)?.join(inner, JoinKind::Inner, Vec::new()));
        }
        let Relation { mut operator, mut inputs, .. } = inner;
        localize_operator(&mut operator, fields);
        if let Operator::Join(kind, conditions) = operator {
            let Ok(sides) = <[_; 2]>::try_from(inputs) else { return internal_err!("a join lacks two sides") };
            return self.join_for_domain(sides, kind, conditions, domain);
        }
        inputs = inputs.into_iter().map(|input| self.for_domain(input, domain)).collect::<Result<_>>()?;
        match &mut operator {
            Operator::Project(values) => values.extend(fields.iter().map(passed)),
            Operator::Window(window) => window.partitions.keys.extend(fields.iter().map(column)),
            // Each row of the domain gets a result, even if no row belongs to it.
            Operator::Aggregate { keys, calls } if keys.is_empty() => {
                keys.extend(fields.iter().map(passed));
                let values = calls.iter().map(or_default).chain(fields.iter().map(|own| Ok(passed(own))));
                let values = Operator::Project(values.collect::<Result<_>>()?);
                let (groups, _, equalities) = self.renamed(Relation::new(operator, inputs), fields);
                return Ok(self.copy(domain)?.join(groups, JoinKind::Left, equalities).then(values));
            }
            Operator::Aggregate { keys, .. } => keys.extend(fields.iter().map(passed)),
            _ => {}
        }
        Ok(Relation::new(operator, inputs))
    }

    fn join_for_domain(
        &mut self,
        [left, right]: [Relation; 2],
        kind: JoinKind,
        conditions: Vec<Expr>,
        domain: &Relation,
    ) -> Result<Relation> {
        let fields = &domain.fields[..];
        let left = self.for_domain(left, domain)?;
        if kind != JoinKind::Full && used_columns(&right, fields).is_empty() {
            return Ok(left.join(right, kind, conditions));
        }
        let right = self.for_domain(right, domain)?;
        let ((right, of_right, equalities), is_full) = (self.renamed(right, fields), kind == JoinKind::Full);
        let pairs = left.join(right, kind, [equalities, conditions].concat());
        if !is_full {
            return Ok(pairs);
        }
        let mut values: Vec<_> = pairs.fields.iter().filter(|own| !fields.contains(own)).map(passed).collect();
        for (field, other) in fields.iter().zip(&of_right) {
            values.push((field.clone(), planned_call("coalesce", vec![column(field), column(other)])?));
        }
        Ok(pairs.then(Operator::Project(values)))
    }
}
