//! Column lineage for text: the input columns whose text ends up in a result.
//!
//! As numbers, `1.1` and `1.10` would become one merge key or one group. So the readers of files must know the columns
//! behind those.
//! The analysis matches names alone, across all the `SELECT`s of a query.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::ControlFlow;

use differential_deltalake_connectors::ComparedAs;
use sqlparser::ast::{
    self, BinaryOperator, DuplicateTreatment, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, GroupByExpr,
    JoinConstraint, JoinOperator, SelectItem, Visit, Visitor,
};

/// The functions that pass text through, each with the number of leading arguments whose text reaches the result.
const TEXT_FUNCTIONS: [(&str, usize); 11] = [
    ("btrim", 1),
    ("coalesce", usize::MAX),
    ("concat", usize::MAX),
    ("concat_ws", usize::MAX),
    ("left", 1),
    ("lower", 1),
    ("lpad", 1),
    ("replace", 1),
    ("right", 1),
    ("split_part", 1),
    ("upper", 1),
];

/// A column or an alias in lower case, and whether it is cast to text on its way into an expression.
type TextSource = (String, ComparedAs);

#[derive(Default)]
pub struct Lineage {
    /// For each alias, the columns and aliases whose text it contains.
    aliases: HashMap<String, Vec<TextSource>>,
    /// Those in a group key, a join's equality or a DISTINCT.
    compared: Vec<TextSource>,
}

fn collect_text_sources(expr: &Expr, names: &mut Vec<TextSource>) {
    let mut pending = vec![(expr, ComparedAs::Inferred)];
    while let Some((expr, how)) = pending.pop() {
        match expr {
            Expr::Identifier(name) => names.push((name.value.to_lowercase(), how)),
            Expr::CompoundIdentifier(parts) => names.extend(parts.last().map(|name| (name.value.to_lowercase(), how))),
            Expr::Nested(inner) | Expr::Trim { expr: inner, .. } | Expr::Substring { expr: inner, .. } => {
                pending.push((inner, how))
            }
            Expr::BinaryOp { left, op: BinaryOperator::StringConcat, right } => {
                pending.extend([(&**left, how), (&**right, how)])
            }
            Expr::Cast { expr, data_type, .. }
                if ["STRING", "TEXT", "CHAR"].iter().any(|name| data_type.to_string().contains(name)) =>
            {
                pending.push((expr, ComparedAs::Text))
            }
            Expr::Function(function) => {
                let count = TEXT_FUNCTIONS
                    .iter()
                    .find(|(own, _)| function.name.to_string().eq_ignore_ascii_case(own))
                    .map_or(0, |own| own.1);
                pending.extend(arguments(function).take(count).map(|argument| (argument, how)));
            }
            _ => {}
        }
    }
}

fn arguments(function: &ast::Function) -> impl Iterator<Item = &Expr> {
    let all = if let FunctionArguments::List(list) = &function.args { &list.args[..] } else { &[] };
    all.iter().filter_map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(inner)) => Some(inner),
        _ => None,
    })
}

fn result(item: &SelectItem) -> Option<&Expr> {
    if let SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } = item { Some(expr) } else { None }
}

impl Visitor for Lineage {
    type Break = ();

    fn pre_visit_select(&mut self, select: &ast::Select) -> ControlFlow<()> {
        for item in &select.projection {
            if let SelectItem::ExprWithAlias { expr, alias } = item {
                collect_text_sources(expr, self.aliases.entry(alias.value.to_lowercase()).or_default());
            }
        }
        let by_position = |key: &Expr| match key {
            Expr::Value(at) => result(select.projection.get(at.to_string().parse::<usize>().ok()?.checked_sub(1)?)?),
            _ => None,
        };
        let keys: Vec<_> = match &select.group_by {
            GroupByExpr::Expressions(keys, _) if select.distinct.is_none() => {
                keys.iter().map(|key| by_position(key).unwrap_or(key)).collect()
            }
            _ => select.projection.iter().filter_map(result).collect(),
        };
        for key in keys {
            collect_text_sources(key, &mut self.compared);
        }
        for join in select.from.iter().flat_map(|from| &from.joins) {
            use JoinOperator::*;
            if let Join(by) | Inner(by) | Left(by) | LeftOuter(by) | Right(by) | RightOuter(by) | FullOuter(by) =
                &join.join_operator
                && let JoinConstraint::Using(names) = by
            {
                let names = names.iter().filter_map(|name| name.0.last()?.as_ident());
                self.compared.extend(names.map(|name| (name.value.to_lowercase(), ComparedAs::Inferred)));
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        match expr {
            // A join's condition may stand in ON or in WHERE. It has a column on each side.
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
                let mut sides = [Vec::new(), Vec::new()];
                collect_text_sources(left, &mut sides[0]);
                collect_text_sources(right, &mut sides[1]);
                if sides.iter().all(|side| !side.is_empty()) {
                    self.compared.extend(sides.concat());
                }
            }
            Expr::Function(function @ ast::Function { args: FunctionArguments::List(list), .. })
                if list.duplicate_treatment == Some(DuplicateTreatment::Distinct)
                    && function.name.to_string().eq_ignore_ascii_case("count") =>
            {
                for argument in arguments(function) {
                    collect_text_sources(argument, &mut self.compared);
                }
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

impl Lineage {
    /// `columns` are the names that `INSERT INTO table (…)` gives the results.
    pub fn of(query: &ast::Query, columns: &[String]) -> Self {
        let mut lineage = Self::default();
        _ = query.visit(&mut lineage);
        for (column, item) in
            columns.iter().zip(query.body.as_select().into_iter().flat_map(|select| &select.projection))
        {
            if let Some(expr) = result(item) {
                collect_text_sources(expr, lineage.aliases.entry(column.to_lowercase()).or_default());
            }
        }
        lineage
    }

    pub fn texts_in(&self, result: &str) -> Vec<String> {
        self.inputs_of(vec![(result.to_lowercase(), ComparedAs::Inferred)]).into_keys().collect()
    }

    pub fn compared_columns(&self) -> BTreeMap<String, ComparedAs> {
        self.inputs_of(self.compared.clone())
    }

    /// Follows aliases to the input columns. A column counts as text if any way to it has a cast to text.
    fn inputs_of(&self, mut pending: Vec<TextSource>) -> BTreeMap<String, ComparedAs> {
        let (mut visited, mut inputs) = (BTreeSet::new(), BTreeMap::new());
        while let Some((name, how)) = pending.pop() {
            let parts = self.aliases.get(&name);
            if visited.insert((name.clone(), how)) {
                pending.extend(parts.into_iter().flatten().map(|(part, own)| (part.clone(), how.max(*own))));
                if parts.is_none_or(|parts| parts.iter().any(|(part, _)| *part == name)) {
                    inputs.entry(name).and_modify(|own: &mut ComparedAs| *own = how.max(*own)).or_insert(how);
                }
            }
        }
        inputs
    }
}
