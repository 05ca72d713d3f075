//! Column lineage for text: the input columns whose text ends up in a result, and those that are computed with.
//!
//! The readers of files must know the columns behind a merge key, where `NA` is text and `1.0` is not `1`. That decides
//! the inputs' types, so the analysis comes before planning. It matches names alone, across all `SELECT`s.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::ControlFlow;

use sqlparser::ast::{
    self, BinaryOperator, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, GroupByExpr, SelectItem, SetExpr,
    TableFactor, Value, ValueWithSpan, Visit, Visitor,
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

/// All names are in lower case.
#[derive(Default)]
pub struct Lineage {
    /// For each alias, the columns and aliases whose text it contains.
    aliases: HashMap<String, Vec<String>>,
    /// The columns and aliases that stand where a text would not do as well as a number or a date.
    computed: Vec<String>,
    /// The addresses of the expressions for which it would.
    in_text_places: HashSet<usize>,
    /// Whether columns are renamed by position, so that any of them may be computed with.
    renames: bool,
}

fn is_text_type(data_type: &ast::DataType) -> bool {
    ["STRING", "TEXT", "CHAR"].iter().any(|name| data_type.to_string().contains(name))
}

/// Whether an expression is a quoted text that is no number, date or boolean.
fn is_word(expr: &Expr) -> bool {
    let Expr::Value(ValueWithSpan { value: Value::SingleQuotedString(text), .. }) = expr else { return false };
    !text.trim().starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first))
        && !["true", "false", "nan", "inf", "infinity"].contains(&&*text.to_lowercase())
}

/// The operands for which a text does as well as a number or a date. The type of any other may decide the value, as it
/// does in `9 < 10`. `is_text` says whether the same holds for the expression itself.
fn text_operands(expr: &Expr, is_text: bool) -> Vec<&Expr> {
    match expr {
        Expr::BinaryOp { left, op: BinaryOperator::StringConcat, right } => vec![left, right],
        Expr::BinaryOp { left, op: BinaryOperator::Eq | BinaryOperator::NotEq, right }
            if is_word(left) || is_word(right) =>
        {
            vec![left, right]
        }
        Expr::InList { expr, list, .. } if list.iter().all(is_word) => vec![expr],
        Expr::Cast { expr, data_type, .. } if is_text_type(data_type) => vec![expr],
        Expr::Like { expr, pattern, .. } | Expr::ILike { expr, pattern, .. } | Expr::RLike { expr, pattern, .. } => {
            vec![expr, pattern]
        }
        Expr::IsNull(expr) | Expr::IsNotNull(expr) | Expr::Trim { expr, .. } | Expr::Substring { expr, .. } => {
            vec![expr]
        }
        Expr::Nested(inner) if is_text => vec![inner],
        Expr::Case { conditions, else_result, .. } if is_text => {
            alternatives(conditions.iter().map(|branch| &branch.result).chain(else_result.as_deref()))
        }
        Expr::Function(function) => match &*function.name.to_string().to_lowercase() {
            "coalesce" | "ifnull" | "nvl" if is_text => alternatives(arguments(function)),
            "nullif" => arguments(function).filter(|_| is_text && arguments(function).any(is_word)).collect(),
            "count" => arguments(function).collect(),
            name => arguments(function).take(text_arguments(name)).collect(),
        },
        _ => Vec::new(),
    }
}

fn text_arguments(function: &str) -> usize {
    TEXT_FUNCTIONS.iter().find(|(own, _)| *own == function).map_or(0, |(_, count)| *count)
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
            Expr::Cast { expr, data_type, .. } if is_text_type(data_type) => pending.push(expr),
            Expr::Case { conditions, else_result, .. } => pending
                .extend(alternatives(conditions.iter().map(|branch| &branch.result).chain(else_result.as_deref()))),
            Expr::Function(function) => match &*function.name.to_string().to_lowercase() {
                "coalesce" | "ifnull" | "nvl" => pending.extend(alternatives(arguments(function))),
                name => pending.extend(arguments(function).take(text_arguments(name))),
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

fn address(expr: &Expr) -> usize {
    std::ptr::from_ref(expr).addr()
}

impl Visitor for Lineage {
    type Break = ();

    /// A result has its name from the first `SELECT` of a `UNION`, and its values from all of them.
    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        let selects = selects(&query.body);
        let results = selects.iter().take(1).flat_map(|first| &first.projection);
        let is_new = |item: &SelectItem| selects.len() > 1 || matches!(item, SelectItem::ExprWithAlias { .. });
        self.name_results(results.map(|item| result_name(item).filter(|_| is_new(item))), &selects);
        for select in &selects {
            let groups = if let GroupByExpr::Expressions(all, _) = &select.group_by { &all[..] } else { &[] };
            self.in_text_places.extend(select.projection.iter().filter_map(result).chain(groups).map(address));
        }
        self.renames |= query.with.iter().flat_map(|with| &with.cte_tables).any(|cte| !cte.alias.columns.is_empty());
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { alias: Some(alias), .. } | TableFactor::Derived { alias: Some(alias), .. } = table {
            self.renames |= !alias.columns.is_empty();
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        let is_text = self.in_text_places.contains(&address(expr));
        self.in_text_places.extend(text_operands(expr, is_text).into_iter().map(address));
        if !is_text && matches!(expr, Expr::Identifier(_) | Expr::CompoundIdentifier(_)) {
            self.computed.extend(text_sources(expr));
        }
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

    pub fn texts_in(&self, result: &str) -> Vec<String> {
        // An alias may have the name of a column that it contains.
        let is_input = |name: &String| self.aliases.get(name).is_none_or(|parts| parts.contains(name));
        self.reached_from(vec![result.to_lowercase()]).into_iter().filter(is_input).collect()
    }

    pub fn computes_with(&self, column: &str) -> bool {
        self.renames || self.reached_from(self.computed.clone()).contains(&column.to_lowercase())
    }

    /// Follows aliases to the names that they contain.
    fn reached_from(&self, mut pending: Vec<String>) -> BTreeSet<String> {
        let mut reached = BTreeSet::new();
        while let Some(name) = pending.pop() {
            let parts = self.aliases.get(&name).into_iter().flatten();
            if reached.insert(name) {
                pending.extend(parts.cloned());
            }
        }
        reached
    }
}
