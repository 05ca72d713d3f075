//! Orders a group of inner joins: it keeps joining the two parts whose result is estimated to be the smallest.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use datafusion_common::{DFSchema, Result};
use datafusion_expr::utils::{conjunction, disjunction, split_binary, split_conjunction};
use datafusion_expr::{Expr, ExprSchemable, Operator as Logic};

use super::pushdown::{is_inner_join, push};
use super::sizes::{Size, Sizes};
use crate::relation::{JoinKind, Operator, Relation, as_equality, cannot_fail};

/// Of the parts that have a column of one class, only this many of the smallest are considered for the next join.
const CANDIDATES: usize = 4;

type Tables = BTreeSet<usize>;

struct Condition {
    expr: Expr,
    /// It is tested once these tables are joined.
    needs: Tables,
    /// If it can be a join's key, the tables of its two operands.
    operands: Option<[Tables; 2]>,
}

/// Some tables, joined.
struct Part {
    relation: Relation,
    tables: Tables,
    size: Size,
    /// One column of each class that it has. A *class* is a set of columns that the conditions make equal.
    classes: BTreeMap<usize, Expr>,
}

/// The tables and conditions of joins that are directly above each other.
#[derive(Default)]
struct Joins {
    tables: Vec<Relation>,
    /// Each with the tables that were joined where it was written. Inner conditions come first.
    conditions: Vec<(Expr, Tables)>,
}

impl Joins {
    fn add(&mut self, relation: Relation) {
        let (is_join, first) = (is_inner_join(&relation), self.tables.len());
        match relation.operator {
            Operator::Filter(own) | Operator::Join(_, own) if is_join => {
                relation.inputs.into_iter().for_each(|input| self.add(input));
                let scope = Tables::from_iter(first..self.tables.len());
                self.conditions.extend(own.into_iter().map(|own| (own, scope.clone())));
            }
            _ => self.tables.push(relation),
        }
    }
}

/// What every alternative of an OR requires: their common conjuncts, and for each table what they ask of it alone.
fn implied_by(condition: &Expr, schema: &DFSchema, tables_of: impl Fn(&Expr) -> Tables) -> Vec<Expr> {
    let (alternatives, tables) = (split_binary(condition, Logic::Or), tables_of(condition));
    if alternatives.len() < 2 || tables.len() < 2 {
        return Vec::new();
    }
    let conjuncts = |own| split_conjunction(own).into_iter().filter(|own| cannot_fail(own, schema)).collect();
    let alternatives: Vec<Vec<_>> = alternatives.into_iter().map(conjuncts).collect();
    let common = alternatives[0].iter().filter(|own| alternatives.iter().all(|others| others.contains(own)));
    let of_table = |table: &usize| {
        let is_own = |own: &&&Expr| tables_of(own) == Tables::from([*table]);
        let parts = alternatives.iter().map(|own| conjunction(own.iter().filter(is_own).map(|own| Expr::clone(own))));
        disjunction(parts.collect::<Option<Vec<_>>>()?)
    };
    common.map(|own| Expr::clone(own)).chain(tables.iter().filter_map(of_table)).collect()
}

/// Puts two columns into one class.
fn equate(classes: &mut Vec<Vec<Expr>>, columns: [&Expr; 2]) {
    let mut class: Vec<_> =
        classes.extract_if(.., |own| columns.iter().any(|column| own.contains(column))).flatten().collect();
    for column in columns {
        if !class.contains(column) {
            class.push(column.clone());
        }
    }
    classes.push(class);
}

/// Optimizes inner joins, and filters them by the conditions `above`.
pub fn order_joins(relation: Relation, above: Vec<Expr>, sizes: &Sizes) -> Result<Relation> {
    let (schema, mut joins) = (relation.schema()?, Joins::default());
    joins.add(relation.filter(above));
    let owners = joins
        .tables
        .iter()
        .enumerate()
        .flat_map(|(nth, own)| own.fields.iter().map(move |field| (field.name().clone(), nth)));
    let owners: HashMap<_, _> = owners.collect();
    let tables_of =
        |expr: &Expr| expr.column_refs().iter().filter_map(|own| owners.get(&own.name).copied()).collect::<Tables>();
    let implied = joins.conditions.iter().flat_map(|(own, _)| implied_by(own, &schema, tables_of));
    let implied: Vec<_> = implied.map(|own| (own, Tables::new())).collect();

    let (mut filters, mut classes, mut conditions) = (vec![Vec::new(); joins.tables.len()], Vec::new(), Vec::new());
    // A key that can fail is computed for the rows that reach it, so then the joins stay in their written order.
    let mut keeps_order = false;
    for (expr, scope) in implied.into_iter().chain(joins.conditions) {
        let (is_safe, tables, equality) = (cannot_fail(&expr, &schema), tables_of(&expr), as_equality(&expr));
        let operands = equality.map(|(operands, _)| operands.map(tables_of));
        let operands = operands.filter(|[a, b]| !a.is_empty() && !b.is_empty() && a.is_disjoint(b));
        match equality {
            _ if is_safe && tables.len() <= 1 => filters[tables.first().copied().unwrap_or(0)].push(expr),
            Some(([a @ Expr::Column(_), b @ Expr::Column(_)], false))
                if is_safe && a.get_type(&schema)? == b.get_type(&schema)? =>
            {
                equate(&mut classes, [a, b])
            }
            _ => {
                keeps_order |= !is_safe && operands.is_some();
                conditions.push(Condition {
                    needs: if is_safe || operands.is_some() { tables } else { scope },
                    operands,
                    expr,
                });
            }
        }
    }
    let mut columns = vec![BTreeMap::<usize, Expr>::new(); filters.len()];
    for (class, column) in classes.iter().enumerate().flat_map(|(nth, class)| class.iter().map(move |own| (nth, own))) {
        let table = tables_of(column).pop_first().unwrap_or(0);
        filters[table].extend(columns[table].insert(class, column.clone()).map(|other| other.eq(column.clone())));
    }
    let mut parts = Vec::new();
    for (nth, ((table, filters), classes)) in joins.tables.into_iter().zip(filters).zip(columns).enumerate() {
        let relation = push(table, filters, sizes)?;
        parts.push(Part { size: sizes.of(&relation), relation, tables: Tables::from([nth]), classes });
    }
    let smallest = |class| {
        parts
            .iter()
            .filter(|part| part.classes.contains_key(&class))
            .map(|part| part.size.whole)
            .fold(f64::MAX, f64::min)
    };
    let class_sizes = (0..classes.len()).map(smallest).collect();
    Ok(JoinOrder { parts, conditions, class_sizes, keeps_order }.join_all())
}

struct JoinOrder {
    /// In the order of their first tables.
    parts: Vec<Part>,
    conditions: Vec<Condition>,
    /// For each class, the size of its smallest table, which is taken to have each value once.
    class_sizes: Vec<f64>,
    keeps_order: bool,
}

impl JoinOrder {
    fn join_all(mut self) -> Relation {
        while self.parts.len() > 1 {
            let ((first, second), size) = self.next_pair();
            let right = self.parts.remove(second);
            let left = &mut self.parts[first];
            let mut conditions = Vec::new();
            for (class, column) in right.classes {
                match left.classes.get(&class) {
                    Some(own) => conditions.push(own.clone().eq(column)),
                    None => _ = left.classes.insert(class, column),
                }
            }
            left.tables.extend(right.tables);
            conditions
                .extend(self.conditions.extract_if(.., |own| own.needs.is_subset(&left.tables)).map(|own| own.expr));
            (left.relation, left.size) = (left.relation.take().join(right.relation, JoinKind::Inner, conditions), size);
        }
        self.parts.swap_remove(0).relation
    }

    /// The two parts to join next, and their size. Two that have no key between them come last.
    fn next_pair(&self) -> ((usize, usize), Size) {
        let mut by_size = Vec::from_iter(0..self.parts.len());
        if !self.keeps_order {
            by_size.sort_by(|a, b| self.parts[*a].size.bytes.total_cmp(&self.parts[*b].size.bytes));
        }
        let (mut members, mut pairs) = (vec![Vec::new(); self.class_sizes.len()], BTreeMap::new());
        let in_order = |a: usize, b: usize| (a.min(b), a.max(b));
        for (class, part) in
            by_size.iter().flat_map(|nth| self.parts[*nth].classes.keys().map(move |class| (*class, *nth)))
        {
            if members[class].len() < CANDIDATES {
                pairs.extend(members[class].iter().map(|other| (in_order(part, *other), 1.0)));
                members[class].push(part);
            }
        }
        for operands in self.conditions.iter().filter_map(|own| own.operands.as_ref()) {
            let parts = operands.each_ref().map(|own| self.parts.iter().position(|part| own.is_subset(&part.tables)));
            if let [Some(a), Some(b)] = parts {
                pairs.insert(in_order(a, b), f64::MAX);
            }
        }
        let estimate = |((a, b), other_keys): ((usize, usize), f64)| {
            let (left, right) = (&self.parts[a], &self.parts[b]);
            let shared = left.classes.keys().filter(|class| right.classes.contains_key(class));
            (
                (a, b),
                left.size.join(right.size, shared.map(|class| self.class_sizes[*class]).product::<f64>() * other_keys),
            )
        };
        let mut keyed = pairs.into_iter().map(estimate);
        let best =
            if self.keeps_order { keyed.next() } else { keyed.min_by(|(_, a), (_, b)| a.bytes.total_cmp(&b.bytes)) };
        best.unwrap_or_else(|| estimate((in_order(by_size[0], by_size[1]), 1.0)))
    }
}
