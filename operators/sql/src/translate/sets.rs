//! VALUES, UNION, EXCEPT and INTERSECT, and recursive WITH queries.

use arrow::datatypes::{DataType, FieldRef};
use datafusion_common::{DFSchema, Result, ScalarValue, internal_err, plan_err};
use datafusion_expr::{Expr, ExprSchemable, LogicalPlan, Values, cast, lit};
use differential_deltalake_core::row::schema::type_name;
use differential_deltalake_expressions::types::{MAX_PRECISION, common};

use super::subqueries::has_subquery;
use super::{Scope, Table, Translator, labels};
use crate::relation::{Call, Function, JoinKind, Operator, Relation, column, passed, shown};
use crate::syntax::planned_call;

/// A column that is text on some side is text on all, unless another side has dates.
fn union_type<'a>(types: impl Iterator<Item = &'a DataType> + Clone) -> Result<DataType> {
    let is_text = types.clone().any(DataType::is_string) && !types.clone().any(DataType::is_temporal);
    if is_text { Ok(DataType::Utf8) } else { common(types) }
}

/// A table's columns under the names and with the types of `fields`.
fn conform(Table { relation, columns, .. }: Table, fields: &[FieldRef]) -> Result<Relation> {
    let value = |(own, field): (&FieldRef, &FieldRef)| {
        let value = match field.data_type() {
            same if same == own.data_type() => column(own),
            // Unlike a cast, this keeps the text that the number had in its file.
            number
                if own.data_type().is_numeric()
                    && common([own.data_type(), number]).is_ok_and(|own| own == *number) =>
            {
                planned_call("coalesce", vec![column(own), lit(ScalarValue::try_from(number)?)])?
            }
            other => cast(column(own), other.clone()),
        };
        Ok((field.clone(), value))
    };
    Ok(relation.then(Operator::Project(columns.iter().zip(fields).map(value).collect::<Result<_>>()?)))
}

impl Translator<'_> {
    pub(super) fn values(&mut self, values: &Values, plan: &LogicalPlan) -> Result<Table> {
        let (scope, start) = (
            Scope { schema: DFSchema::empty().into(), columns: Vec::new() },
            Relation::new(Operator::Start, Vec::new()),
        );
        let item = |item: &Expr| match item {
            // The planner has cast the items to a type of its own choice.
            Expr::Cast(cast) => self.resolve(&cast.expr, &scope),
            Expr::Literal(value, _) if value.is_null() => Ok(lit(ScalarValue::Null)),
            other => self.resolve(other, &scope),
        };
        let rows = values.values.iter().map(|row| row.iter().map(item).collect()).collect::<Result<Vec<Vec<_>>>>()?;
        if rows.iter().flatten().any(|item| has_subquery(item) || item.contains_outer()) {
            let row = |row: &Vec<Expr>| self.project(Table::of(start.clone()), row, &scope, plan);
            let rows = values.values.iter().map(row).collect::<Result<_>>()?;
            return self.union(rows, labels(plan)).map(Table::of);
        }
        let field = |(at, name)| {
            let types = rows.iter().map(|row: &Vec<Expr>| Expr::get_type(&row[at], &*scope.schema));
            Ok(self.names.field(name, &common(&types.collect::<Result<Vec<_>>>()?)?))
        };
        let fields = labels(plan).enumerate().map(field).collect::<Result<_>>()?;
        Ok(Table::of(Relation::new(Operator::Values(fields, rows), Vec::new())))
    }

    pub(super) fn union<'n>(&self, sides: Vec<Table>, names: impl Iterator<Item = &'n str>) -> Result<Relation> {
        let field = |(at, name): (usize, _)| {
            Ok(self.names.field(name, &union_type(sides.iter().map(|side| side.columns[at].data_type()))?))
        };
        let fields = names.enumerate().map(field).collect::<Result<Vec<_>>>()?;
        Ok(Relation::new(Operator::Union, sides.into_iter().map(|side| conform(side, &fields)).collect::<Result<_>>()?))
    }

    /// Counts each row's copies on both sides of `union`.
    pub(super) fn set_operation(&mut self, union: &LogicalPlan, is_intersect: bool, is_all: bool) -> Result<Table> {
        let [left, right] = union.inputs()[..] else { return internal_err!("a set operation lacks two sides") };
        let mut sides = vec![self.table(left)?, self.table(right)?];
        for (side, mark) in sides.iter_mut().zip([Some(true), None]) {
            side.columns.extend(self.compute(&mut side.relation, [(lit(ScalarValue::Boolean(mark)), "left")])?);
        }
        let rows = self.union(sides, labels(union).chain(["left"]))?;
        let (columns, mark) = rows.fields.split_at(rows.fields.len() - 1);
        let count = |name, argument| {
            (self.names.field(name, &DataType::Int64), Call { function: Function::Count, argument, is_distinct: false })
        };
        let calls = vec![count("left rows", column(&mark[0])), count("rows", lit(1i64))];
        let [left, all] = [0, 1].map(|nth| column(&calls[nth].0));
        let right = planned_call("-", vec![all.clone(), left.clone()])?;
        let (condition, copies) = match (is_intersect, is_all) {
            (true, _) => {
                (left.clone().gt(lit(0i64)).and(all.gt(left.clone())), planned_call("least", vec![left, right])?)
            }
            (false, false) => (left.eq(all), lit(1i64)),
            (false, true) => (left.clone().gt(right.clone()), planned_call("-", vec![left, right])?),
        };
        let (columns, keys) = (columns.to_vec(), columns.iter().map(passed).collect());
        let rows = rows.then(Operator::Aggregate { keys, calls }).filter(vec![condition]);
        Ok(Table::new(if is_all { rows.then(Operator::Repeat(copies)) } else { rows }, columns))
    }

    /// The columns have the types of the first rows, widened once for what the recursive term gives.
    pub(super) fn recursion(
        &mut self,
        id: usize,
        is_distinct: bool,
        inputs: &[LogicalPlan],
        plan: &LogicalPlan,
    ) -> Result<Table> {
        let first = self.table(&inputs[0])?;
        let mut fields: Vec<_> =
            first.columns.iter().zip(labels(plan)).map(|(own, name)| self.names.field(name, own.data_type())).collect();
        let mut is_widened = false;
        loop {
            self.work_tables.insert(id, fields.clone());
            let term = self.table(&inputs[1])?;
            let wider = |(field, own): (&FieldRef, &FieldRef)| {
                Ok(match union_type([field.data_type(), own.data_type()].into_iter())? {
                    same if same == *field.data_type() => field.clone(),
                    _ if is_widened => {
                        let (name, own) = (shown(field.name()), type_name(own.data_type()));
                        return plan_err!(
                            "`{name}` gets a wider type at each level of its recursion, such as {own}, so it needs a CAST"
                        );
                    }
                    DataType::Decimal128(_, scale) => {
                        self.names.field(field.name(), &DataType::Decimal128(MAX_PRECISION, scale))
                    }
                    other => self.names.field(field.name(), &other),
                })
            };
            let wider = fields.iter().zip(&term.columns).map(wider).collect::<Result<Vec<_>>>()?;
            if wider == fields {
                check_term(&term.relation)?;
                let inputs = vec![conform(first, &fields)?, conform(term, &fields)?];
                let recursion = Relation::new(Operator::Recursive { id, is_distinct }, inputs);
                if recursion.reads_work_table() || !recursion.outer_columns().is_empty() {
                    return plan_err!("a recursive WITH query cannot use the rows of a query around it");
                }
                return Ok(Table::of(recursion));
            }
            (fields, is_widened) = (wider, true);
        }
    }
}

/// Refuses a term whose result for a level's rows is not the sum of its results for each of them.
fn check_term(term: &Relation) -> Result<()> {
    use Operator::*;
    let recursive: Vec<_> = term.inputs.iter().map(Relation::reads_work_table).collect();
    let what = match (&term.operator, &recursive[..]) {
        (Read(..), _) => return Ok(()),
        (Filter(_) | Extend(_) | Project(_) | Unnest { .. }, _) => return check_term(&term.inputs[0]),
        (Union, _) if !recursive.contains(&false) => return term.inputs.iter().try_for_each(check_term),
        (Join(JoinKind::Inner, _), [false, true]) => return check_term(&term.inputs[1]),
        (Join(kind, _), [true, false]) if *kind != JoinKind::Full => return check_term(&term.inputs[0]),
        (Join(..), [true, true]) => "twice",
        (Join(..), _) => "in a subquery, or on the side of an outer join that may be null",
        (Union, _) => "in only some parts of its last UNION",
        _ => "below a group, DISTINCT, a window or LIMIT",
    };
    plan_err!("a recursive WITH query reads itself {what}, which is not supported")
}
