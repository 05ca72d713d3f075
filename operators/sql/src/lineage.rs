//! Column lineage for text: the input columns whose text ends up in a result.
//!
//! The readers of files must know the columns behind a merge key, where `NA` is text and `1.0` is not `1`. That decides
//! the inputs' types, so the analysis comes before planning. It matches names alone, across all the `SELECT`s of a query.

use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow;

use sqlparser::ast::{
    self, BinaryOperator, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, SelectItem, SetExpr, Value, Visit,
    Visitor,
};

/// The functions that pass text through, each with the number of leading arguments whose text reaches the result.
const TEXT_FUNCTIONS: [(&str, usize); 11] = [
    ("btrim", 1),
    ("concat", usize::MAX),
    ("concat_ws", usize::MAX),
    ("left", 1),
    ("lower", 1),
    ("lpad", 1),
    ("nullif", 1),
    ("replace", 1),
    ("right", 1),
    ("split_part", 1),
    ("upper", 1),
];

/// For each alias, the columns and aliases whose text it contains. All names are in lower case.
#[derive(Default)]
pub struct Lineage {
    aliases: HashMap<String, Vec<String>>,
}

fn text_sources(expr: &Expr) -> Vec<String> {
    let (mut pending, mut found) = (vec![expr], Vec::new());
    while let Some(expr) = pending.pop() {
        match expr {
            Expr::Identifier(name) => found.push(name.value.to_lowercase()),
            Expr::CompoundIdentifier(parts) => found.extend(parts.last().map(|name| name.value.to_lowercase())),
            Expr::Nested(inner) | Expr::Trim { expr: inner, .. } | Expr::Substring { expr: inner, .. } => {
                pending.push(inner)
            }
            Expr::BinaryOp { left, op: BinaryOperator::StringConcat, right } => pending.extend([&**left, &**right]),
            Expr::Cast { expr, data_type, .. }
                if ["STRING", "TEXT", "CHAR"].iter().any(|name| data_type.to_string().contains(name)) =>
            {
                pending.push(expr)
            }
            Expr::Case { conditions, else_result, .. } => pending
                .extend(alternatives(conditions.iter().map(|branch| &branch.result).chain(else_result.as_deref()))),
            Expr::Function(function) => match &*function.name.to_string().to_lowercase() {
                "coalesce" | "ifnull" | "nvl" => pending.extend(alternatives(arguments(function))),
                name => {
                    let count = TEXT_FUNCTIONS.iter().find(|(own, _)| *own == name).map_or(0, |(_, count)| *count);
                    pending.extend(arguments(function).take(count));
                }
            },
            _ => {}
        }
    }
    found
}

/// The values among which an expression chooses, unless one is a number. That would make a number of any text.
fn alternatives<'a>(values: impl Iterator<Item = &'a Expr>) -> Vec<&'a Expr> {
    fn is_number(expr: &Expr) -> bool {
        match expr {
            Expr::Nested(inner) | Expr::UnaryOp { expr: inner, .. } => is_number(inner),
            other => matches!(other, Expr::Value(own) if matches!(own.value, Value::Number(..))),
        }
    }
    Some(values.collect::<Vec<_>>()).filter(|values| !values.iter().copied().any(is_number)).unwrap_or_default()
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

/// The `SELECT`s whose rows a query returns, from left to right.
fn selects(body: &SetExpr) -> Vec<&ast::Select> {
    let (mut pending, mut found) = (vec![body], Vec::new());
    while let Some(body) = pending.pop() {
        match body {
            SetExpr::Select(select) => found.push(&**select),
            SetExpr::Query(inner) => pending.push(&inner.body),
            SetExpr::SetOperation { left, right, .. } => pending.extend([&**right, &**left]),
            _ => {}
        }
    }
    found
}

fn result_name(item: &SelectItem) -> Option<&str> {
    match item {
        SelectItem::ExprWithAlias { alias: name, .. } | SelectItem::UnnamedExpr(Expr::Identifier(name)) => {
            Some(&name.value)
        }
        SelectItem::UnnamedExpr(Expr::CompoundIdentifier(parts)) => Some(&parts.last()?.value),
        _ => None,
    }
}

impl Visitor for Lineage {
    type Break = ();

    /// A result has its name from the first `SELECT` of a `UNION`, and its values from all of them.
    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        let selects = selects(&query.body);
        let results = selects.iter().take(1).flat_map(|first| &first.projection);
        let is_new = |item: &SelectItem| selects.len() > 1 || matches!(item, SelectItem::ExprWithAlias { .. });
        self.name_results(results.map(|item| result_name(item).filter(|_| is_new(item))), &selects);
        ControlFlow::Continue(())
    }
}

impl Lineage {
    /// `columns` are the names that `INSERT INTO table (…)` gives the results.
    pub fn of(query: &ast::Query, columns: &[String]) -> Self {
        let mut lineage = Self::default();
        _ = query.visit(&mut lineage);
        lineage.name_results(columns.iter().map(|name| Some(name.as_str())), &selects(&query.body));
        lineage
    }

    fn name_results<'a>(&mut self, names: impl Iterator<Item = Option<&'a str>>, selects: &[&ast::Select]) {
        for (nth, name) in names.enumerate().filter_map(|(nth, name)| Some((nth, name?))) {
            let results = selects.iter().filter_map(|select| result(select.projection.get(nth)?));
            self.aliases.entry(name.to_lowercase()).or_default().extend(results.flat_map(text_sources));
        }
    }

    /// Follows aliases from a result to the input columns.
    pub fn texts_in(&self, result: &str) -> Vec<String> {
        let (mut pending, mut reached) = (vec![result.to_lowercase()], BTreeSet::new());
        while let Some(name) = pending.pop() {
            let parts = self.aliases.get(&name).into_iter().flatten();
            if reached.insert(name) {
                pending.extend(parts.cloned());
            }
        }
        // An alias may have the name of a column that it contains.
        reached.into_iter().filter(|name| self.aliases.get(name).is_none_or(|parts| parts.contains(name))).collect()
    }
}
