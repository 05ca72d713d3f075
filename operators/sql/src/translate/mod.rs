//! Translates DataFusion's logical plan into relations, in which subqueries are joins and every function is our own.
//!
//! DataFusion's type coercion and optimizer are not used. They lose digits and years, drop casts that round, and move a
//! division in front of the CASE, subquery or join that guards it.

pub mod aggregates;
mod decorrelate;
mod groups;
mod sets;
mod subqueries;
mod windows;

use std::collections::HashMap;

use arrow::datatypes::{FieldRef, SchemaRef};
use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{Column, DFSchemaRef, Result, not_impl_err, plan_datafusion_err, plan_err};
use datafusion_expr::{Distinct, Expr, ExprSchemable, JoinType, LogicalPlan, SortExpr};
use differential_deltalake_expressions::functions::{EXPLODE, EXPLODE_OUTER, EXPLODE_POSITION, SUBQUERY};

use crate::optimize::is_inner_join;
use crate::relation::{JoinKind, Names, Operator, Origin, Relation, RelationalPlan, column, replace, substitute};
use crate::resolve::{Marked, Marker};
use crate::statement::GENERATED;

/// The most operators that are copied for subqueries, grouping sets and functions that read a relation again.
const MAX_COPIED: usize = 20_000;

/// A node of the logical plan, translated.
#[derive(Clone)]
struct Table {
    relation: Relation,
    /// For each of the node's columns, the relation's.
    columns: Vec<FieldRef>,
    /// The order of a subquery's rows, for a LIMIT or a function above that has none of its own.
    order: Vec<SortExpr>,
}

/// What the logical plan's names mean.
#[derive(Clone)]
struct Scope {
    schema: DFSchemaRef,
    columns: Vec<FieldRef>,
}

struct Translator<'a> {
    inputs: &'a [(&'a str, SchemaRef)],
    names: &'a Names,
    shared: Vec<Relation>,
    /// How often each WITH query is used, and those that are shared.
    uses: HashMap<usize, usize>,
    with_queries: HashMap<usize, Table>,
    work_tables: HashMap<usize, Vec<FieldRef>>,
    /// The enclosing queries, from the outermost.
    outer: Vec<Scope>,
    copied: usize,
}

/// The root of the result is a projection of the query's columns.
pub fn translate(plan: &LogicalPlan, inputs: &[(&str, SchemaRef)], names: &Names) -> Result<RelationalPlan> {
    let (shared, uses, with_queries, work_tables, outer, copied) = Default::default();
    let mut translator = Translator { inputs, names, shared, uses, with_queries, work_tables, outer, copied };
    plan.apply_with_subqueries(|node| {
        let Some(Marker::With { id, .. }) = Marked::of(node).map(|own| own.marker) else {
            return Ok(TreeNodeRecursion::Continue);
        };
        let uses = translator.uses.entry(id).and_modify(|uses| *uses += 1).or_insert(1);
        Ok(if *uses == 1 { TreeNodeRecursion::Continue } else { TreeNodeRecursion::Jump })
    })?;
    let Table { relation, columns, .. } = translator.table(plan)?;
    let results = columns.iter().zip(labels(plan));
    let results = results.map(|(own, name)| (names.field(name, own.data_type()), column(own)));
    Ok(RelationalPlan { root: relation.then(Operator::Project(results.collect())), shared: translator.shared })
}

/// The names of a node's columns, as a user would write them.
fn labels(plan: &LogicalPlan) -> impl Iterator<Item = &str> {
    plan.schema().fields().iter().map(|field| field.name().rsplit(GENERATED).next().unwrap_or_default())
}

/// The list, if an expression is a call that gives a row for each of its items.
fn exploded(expr: &Expr) -> Option<(&str, &Expr)> {
    let Expr::ScalarFunction(call) = expr else { return None };
    [EXPLODE, EXPLODE_OUTER, EXPLODE_POSITION]
        .contains(&call.name())
        .then(|| Some((call.name(), call.args.first()?)))?
}

/// Makes the copies of a relation break ties alike, whichever of its columns each of them needs.
fn with_fixed_ties(Relation { mut operator, inputs, .. }: Relation) -> Relation {
    if let Operator::Window(window) = &mut operator {
        window.partitions.ties.extend(inputs[0].fields.iter().map(column));
    }
    Relation::new(operator, inputs.into_iter().map(with_fixed_ties).collect())
}

impl Table {
    fn new(relation: Relation, columns: Vec<FieldRef>) -> Self {
        Self { relation, columns, order: Vec::new() }
    }

    fn of(relation: Relation) -> Self {
        Self { columns: relation.fields.clone(), relation, order: Vec::new() }
    }

    fn scope(&self, plan: &LogicalPlan) -> Scope {
        Scope { schema: plan.schema().clone(), columns: self.columns.clone() }
    }
}

impl Scope {
    fn find(&self, name: &Column) -> Result<&FieldRef> {
        self.schema.index_of_column(name).map(|at| &self.columns[at])
    }
}

impl Translator<'_> {
    fn table(&mut self, plan: &LogicalPlan) -> Result<Table> {
        match plan {
            LogicalPlan::TableScan(scan) => {
                let name = scan.table_name.table();
                let nth = self.inputs.iter().position(|(own, _)| *own == name);
                let origin = Origin::Input(nth.ok_or_else(|| plan_datafusion_err!("there is no input `{name}`"))?);
                Ok(self.read(origin, plan.schema().fields()))
            }
            LogicalPlan::SubqueryAlias(alias) => self.table(&alias.input),
            LogicalPlan::EmptyRelation(empty) if empty.produce_one_row => {
                Ok(Table::of(Relation::new(Operator::Start, Vec::new())))
            }
            LogicalPlan::Values(values) => self.values(values, plan),
            LogicalPlan::Filter(filter) => {
                let table = self.table(&filter.input)?;
                let scope = table.scope(&filter.input);
                Ok(Table { relation: self.filter(table.relation, &filter.predicate, &scope)?, ..table })
            }
            LogicalPlan::Projection(projection) => {
                let table = self.table(&projection.input)?;
                let scope = table.scope(&projection.input);
                self.project(table, &projection.expr, &scope, plan)
            }
            LogicalPlan::Join(join) => self.join(join),
            LogicalPlan::Union(union) => {
                let sides = union.inputs.iter().map(|input| self.table(input)).collect::<Result<_>>()?;
                self.union(sides, labels(plan)).map(Table::of)
            }
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate, plan),
            LogicalPlan::Distinct(Distinct::All(input)) => {
                let Table { relation, columns, order } = self.table(input)?;
                let keys: Vec<_> = columns.iter().map(|own| (self.names.like(own), column(own))).collect();
                let key =
                    |own: &SortExpr| Some(own.with_expr(column(&keys.iter().find(|(_, key)| *key == own.expr)?.0)));
                let order = order.iter().map_while(key).collect();
                Ok(Table { order, ..Table::of(relation.then(Operator::Aggregate { keys, calls: Vec::new() })) })
            }
            LogicalPlan::Distinct(Distinct::On(distinct)) => self.distinct_on(distinct, plan),
            LogicalPlan::Window(window) => self.windows(window),
            LogicalPlan::Sort(sort) => {
                let mut table = self.table(&sort.input)?;
                let scope = table.scope(&sort.input);
                table.order = self.order(&sort.expr, &scope, &mut table.relation)?;
                Ok(table)
            }
            LogicalPlan::Limit(limit) => self.limit(limit),
            _ if let Some(marked) = Marked::of(plan) => match marked.marker {
                Marker::With { id, depth } => self.with_query(id, depth, &marked.inputs[0]),
                Marker::Lateral => self.table(&marked.inputs[0]),
                Marker::SetOperation { is_intersect, is_all } => {
                    self.set_operation(&marked.inputs[0], is_intersect, is_all)
                }
                Marker::Recursive { id, is_distinct } => self.recursion(id, is_distinct, &marked.inputs, plan),
                Marker::WorkTable(id) => Ok(self.read(Origin::WorkTable(id), &self.work_tables[&id])),
            },
            other => not_impl_err!("{} is not supported", other.display().to_string().split(':').next().unwrap_or("")),
        }
    }

    fn read(&self, origin: Origin, fields: &[FieldRef]) -> Table {
        let columns = fields.iter().map(|field| (self.names.like(field), field.name().clone()));
        Table::of(Relation::new(Operator::Read(origin, columns.collect()), Vec::new()))
    }

    /// Translates the names in an expression, and leaves its subqueries.
    fn resolve(&self, expr: &Expr, scope: &Scope) -> Result<Expr> {
        let resolved = expr.clone().transform_up(|node| {
            Ok(Transformed::yes(match node {
                Expr::Alias(alias) => *alias.expr,
                Expr::Column(name) => column(scope.find(&name)?),
                Expr::OuterReferenceColumn(_, name) => {
                    let field = self.outer.iter().rev().find_map(|outer| outer.find(&name).ok());
                    let field =
                        field.ok_or_else(|| plan_datafusion_err!("a subquery uses {name}, which is not grouped"))?;
                    Expr::OuterReferenceColumn(field.clone(), Column::from_name(field.name()))
                }
                Expr::ScalarFunction(mut call) if call.name() == SUBQUERY => call.args.swap_remove(0),
                other => other,
            }))
        });
        Ok(resolved?.data)
    }

    /// Translates an expression over `relation`, which gains the columns for its subqueries.
    fn expression(&mut self, expr: &Expr, scope: &Scope, relation: &mut Relation) -> Result<Expr> {
        if expr.exists(|node| Ok(exploded(node).is_some()))? {
            return plan_err!("`explode` and `unnest` belong in the list of a SELECT, or in FROM");
        }
        self.join_subqueries(self.resolve(expr, scope)?, scope, relation)
    }

    fn expressions(&mut self, exprs: &[Expr], scope: &Scope, relation: &mut Relation) -> Result<Vec<Expr>> {
        exprs.iter().map(|expr| self.expression(expr, scope, relation)).collect()
    }

    /// Sorting by a constant changes nothing, so those are left out.
    fn order(&mut self, order: &[SortExpr], scope: &Scope, relation: &mut Relation) -> Result<Vec<SortExpr>> {
        let order = order.iter().filter(|own| own.expr.as_literal().is_none());
        order.map(|own| Ok(own.with_expr(self.expression(&own.expr, scope, relation)?))).collect()
    }

    /// Gives each value a column. One that is a column already stays as it is.
    fn compute<'n>(
        &self,
        relation: &mut Relation,
        values: impl IntoIterator<Item = (Expr, &'n str)>,
    ) -> Result<Vec<FieldRef>> {
        let (schema, mut columns, mut added) = (relation.schema()?, Vec::new(), Vec::new());
        for (value, name) in values {
            if let Expr::Column(own) = &value {
                columns.push(relation.fields[schema.index_of_column(own)?].clone());
                continue;
            }
            let field = self.names.field(name, &value.get_type(&schema)?);
            columns.push(field.clone());
            added.push((field, value));
        }
        *relation = relation.take().extend(added);
        Ok(columns)
    }

    fn project(&mut self, mut table: Table, exprs: &[Expr], scope: &Scope, plan: &LogicalPlan) -> Result<Table> {
        let values =
            exprs.iter().map(|expr| self.join_subqueries(self.resolve(expr, scope)?, scope, &mut table.relation));
        let mut values = values.collect::<Result<Vec<_>>>()?;
        while let Some(position) = self.unnest(&mut table.relation, &mut values)? {
            table.order.push(position.sort(true, false));
        }
        // This keeps the optimizer from moving a key of the joins above in among those below, where it could fail.
        if is_inner_join(&table.relation) {
            table.relation = table.relation.then(Operator::Extend(Vec::new()));
        }
        table.columns = self.compute(&mut table.relation, values.into_iter().zip(labels(plan)))?;
        Ok(table)
    }

    /// Unnests the innermost list that `values` explode, and puts its items in their place. Returns their positions.
    fn unnest(&self, relation: &mut Relation, values: &mut [Expr]) -> Result<Option<Expr>> {
        let mut calls = Vec::new();
        for value in &*values {
            value.apply(|node| {
                let Some((name, list)) = exploded(node) else { return Ok(TreeNodeRecursion::Continue) };
                if !list.exists(|inner| Ok(exploded(inner).is_some()))? {
                    calls.push((name, list, node));
                }
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
        let Some(&(_, list, call)) = calls.iter().find(|(name, ..)| *name != EXPLODE_POSITION) else {
            return Ok(None);
        };
        if calls.iter().any(|(_, other, _)| *other != list) {
            return plan_err!(
                "a SELECT explodes two lists, which Spark would cross and DuckDB would zip, so move them to FROM"
            );
        }
        let (list, keeps_empty) = (list.clone(), calls.iter().any(|(name, ..)| *name == EXPLODE_OUTER));
        let item = self.names.field("item", &call.get_type(&relation.schema()?)?);
        let position = self.names.field("position", &arrow::datatypes::DataType::Int64);
        for value in values {
            *value = replace(std::mem::take(value), |node| {
                let (name, _) = exploded(node).filter(|(_, own)| **own == list)?;
                Some(column(if name == EXPLODE_POSITION { &position } else { &item }))
            });
        }
        *relation = relation.take().then(Operator::Unnest { list, item, position: position.clone(), keeps_empty });
        Ok(Some(column(&position)))
    }

    fn join(&mut self, join: &datafusion_expr::Join) -> Result<Table> {
        fn is_lateral(plan: &LogicalPlan) -> bool {
            match plan {
                LogicalPlan::Join(_) | LogicalPlan::SubqueryAlias(_) => plan.inputs().into_iter().any(is_lateral),
                _ => Marked::of(plan).is_some_and(|own| own.marker == Marker::Lateral),
            }
        }
        let mut left = self.table(&join.left)?;
        let mut right = match is_lateral(&join.right) {
            true => self.subquery(&join.right, &left.scope(&join.left))?,
            false => self.table(&join.right)?,
        };
        let columns = [&left.columns[..], &right.columns].concat();
        let scope = Scope { schema: join.left.schema().join(join.right.schema())?.into(), columns };
        let kind = match join.join_type {
            JoinType::Inner => {
                let pairs = self.apply(left.relation, right.relation, JoinKind::Inner, Vec::new())?;
                let pairs = join.filter.iter().try_fold(pairs, |pairs, own| self.filter(pairs, own, &scope))?;
                let order = if is_lateral(&join.right) { [left.order, right.order].concat() } else { Vec::new() };
                return Ok(Table { relation: pairs, columns: scope.columns, order });
            }
            JoinType::Right | JoinType::Full if is_lateral(&join.right) => {
                return plan_err!("LATERAL and UNNEST need an inner or a left join");
            }
            JoinType::Right => {
                std::mem::swap(&mut left.relation, &mut right.relation);
                JoinKind::Left
            }
            JoinType::Left => JoinKind::Left,
            JoinType::Full => JoinKind::Full,
            JoinType::LeftSemi => JoinKind::Semi,
            JoinType::LeftAnti => JoinKind::Anti,
            other => return not_impl_err!("the {other} join is not supported"),
        };
        let conditions = join.filter.iter().map(|own| self.resolve(own, &scope)).collect::<Result<Vec<_>>>()?;
        if conditions.iter().any(subqueries::has_subquery) {
            return plan_err!("only an inner join's ON can have a subquery, so compute it in a subquery in FROM");
        }
        let columns = if matches!(kind, JoinKind::Semi | JoinKind::Anti) { left.columns } else { scope.columns };
        Ok(Table::new(self.apply(left.relation, right.relation, kind, conditions)?, columns))
    }

    /// A WITH query that holds state and is used twice is shared.
    fn with_query(&mut self, id: usize, depth: usize, plan: &LogicalPlan) -> Result<Table> {
        if !self.with_queries.contains_key(&id) {
            let inner = self.outer.split_off(depth.min(self.outer.len()));
            let table = self.table(plan)?;
            self.outer.extend(inner);
            if self.uses.get(&id) < Some(&2) {
                return Ok(table);
            } else if !Self::can_share(&table.relation) {
                return Ok(Table { relation: with_fixed_ties(table.relation), ..table });
            }
            let table = Table { relation: self.share(table.relation), ..table };
            self.with_queries.insert(id, table);
        }
        let Table { relation, columns, order } = self.with_queries[&id].clone();
        let new: Vec<_> = relation.fields.iter().map(|own| self.names.like(own)).collect();
        let renamed: Vec<_> = relation.fields.iter().cloned().zip(new.iter().map(column)).collect();
        let (schema, values) =
            (relation.schema()?, new.iter().cloned().zip(relation.fields.iter().map(column)).collect());
        let columns =
            columns.iter().map(|own| Ok(new[schema.index_of_column(&Column::from_name(own.name()))?].clone()));
        Ok(Table {
            columns: columns.collect::<Result<_>>()?,
            order: order.iter().map(|own| own.with_expr(substitute(own.expr.clone(), &renamed))).collect(),
            relation: relation.then(Operator::Project(values)),
        })
    }

    fn can_share(relation: &Relation) -> bool {
        relation.holds_state() && !relation.reads_work_table() && relation.outer_columns().is_empty()
    }

    /// Prepares a relation for being copied. If it holds state, its copies then read one result.
    fn share(&mut self, relation: Relation) -> Relation {
        if !Self::can_share(&relation) {
            return with_fixed_ties(relation);
        }
        let columns = relation.fields.iter().map(|field| (field.clone(), field.name().clone())).collect();
        self.shared.push(relation);
        Relation::new(Operator::Read(Origin::Shared(self.shared.len() - 1), columns), Vec::new())
    }

    fn copy(&mut self, relation: &Relation) -> Result<Relation> {
        self.copied += relation.nodes().count();
        if self.copied > MAX_COPIED {
            return plan_err!(
                "its subqueries and groups need more than {MAX_COPIED} operators, so keep a part in a table of its own"
            );
        }
        Ok(relation.clone())
    }
}
