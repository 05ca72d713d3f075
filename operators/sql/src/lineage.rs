//! Column lineage for text: the input columns whose text ends up in a result.
//!
//! As numbers, `1.1` and `1.10` would become one merge key or one group. So the readers of files must know the columns
//! behind those. That decides the inputs' types, so the analysis comes before planning. It matches names alone, across
//! all the `SELECT`s of a query.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::ControlFlow;

use sqlparser::ast::{
    self, BinaryOperator, DuplicateTreatment, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, GroupByExpr,
    JoinConstraint, JoinOperator, SelectItem, SetExpr, SetQuantifier, Visit, Visitor, visit_expressions,
};

/// The functions that pass text through, each with the number of leading arguments whose text reaches the result.
pub const TEXT_FUNCTIONS: [(&str, usize); 14] = [
    ("btrim", 1),
    ("coalesce", usize::MAX),
    ("concat", usize::MAX),
    ("concat_ws", usize::MAX),
    ("ifnull", 2),
    ("left", 1),
    ("lower", 1),
    ("lpad", 1),
    ("nullif", 1),
    ("nvl", 2),
    ("replace", 1),
    ("right", 1),
    ("split_part", 1),
    ("upper", 1),
];

/// Stands for all columns, as in `SELECT *`.
const EVERY_COLUMN: &str = "*";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum ComparedAs {
    /// In whatever type the column has.
    Inferred,
    /// After a cast to text.
    Text,
}

/// A column or an alias in lower case, and whether it is cast to text on its way into an expression.
type TextSource = (String, ComparedAs);

#[derive(Default)]
pub struct Lineage {
    /// For each alias, the columns and aliases whose text it contains.
    aliases: HashMap<String, Vec<TextSource>>,
    /// Those in a group key, a join's equality or a DISTINCT, and those that WHERE uses as text.
    compared: Vec<TextSource>,
    /// Those that are cast to text, anywhere.
    cast: Vec<TextSource>,
    /// Those in the query's own results.
    returned: Vec<TextSource>,
    /// Those that are used, with no cast, where a text is not as good as a number, as in `max(price)`.
    computed: Vec<TextSource>,
}

/// Delivers each source with the expression that names it.
fn collect_text_sources(expr: &Expr, found: &mut dyn FnMut(TextSource, &Expr)) {
    let mut pending = vec![(expr, ComparedAs::Inferred)];
    while let Some((expr, how)) = pending.pop() {
        match expr {
            Expr::Identifier(name) => found((name.value.to_lowercase(), how), expr),
            Expr::CompoundIdentifier(parts) if let Some(name) = parts.last() => {
                found((name.value.to_lowercase(), how), expr)
            }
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
            Expr::Case { conditions, else_result, .. } => {
                let results = conditions.iter().map(|branch| &branch.result).chain(else_result.as_deref());
                pending.extend(results.map(|result| (result, how)))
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

fn result_name(item: &SelectItem) -> Option<String> {
    match item {
        SelectItem::ExprWithAlias { alias: name, .. } | SelectItem::UnnamedExpr(Expr::Identifier(name)) => {
            Some(name.value.to_lowercase())
        }
        SelectItem::UnnamedExpr(Expr::CompoundIdentifier(parts)) => Some(parts.last()?.value.to_lowercase()),
        _ => None,
    }
}

/// Builds a [`Lineage`].
#[derive(Default)]
struct LineageVisitor {
    lineage: Lineage,
    /// The names that stand where their text would do as well as their number.
    as_text: HashSet<*const Expr>,
}

impl LineageVisitor {
    fn sources(&mut self, expr: &Expr) -> Vec<TextSource> {
        let mut names = Vec::new();
        collect_text_sources(expr, &mut |name, expr| {
            names.push(name);
            self.as_text.insert(expr);
        });
        names
    }

    fn compare(&mut self, expr: &Expr) {
        let sources = self.sources(expr);
        self.lineage.compared.extend(sources);
    }

    /// A result of a `UNION` has its name from the first `SELECT`, and its values from all of them.
    fn name_union_results(&mut self, selects: &[&ast::Select]) {
        let [first, _, ..] = selects else { return };
        for (nth, name) in first.projection.iter().enumerate().filter_map(|(nth, item)| Some((nth, result_name(item)?)))
        {
            let results = selects.iter().filter_map(|select| result(select.projection.get(nth)?));
            let sources: Vec<_> = results.flat_map(|expr| self.sources(expr)).collect();
            self.lineage.aliases.entry(name).or_default().extend(sources);
        }
    }

    fn compare_results(&mut self, select: &ast::Select) {
        for expr in select.projection.iter().filter_map(result) {
            self.compare(expr);
        }
    }

    /// A join's equality has a column on each side.
    fn compare_equalities(&mut self, condition: &Expr) {
        _ = visit_expressions(condition, |expr| {
            if let Expr::BinaryOp { left, op: BinaryOperator::Eq, right } = expr {
                let has_column = |side| {
                    let mut found = false;
                    collect_text_sources(side, &mut |_, _| found = true);
                    found
                };
                if has_column(left) && has_column(right) {
                    self.compare(left);
                    self.compare(right);
                }
            }
            ControlFlow::<()>::Continue(())
        });
    }

    fn compare_join_keys(&mut self, select: &ast::Select) {
        use JoinOperator::*;
        let joins = || select.from.iter().flat_map(|from| &from.joins);
        for join in joins() {
            let (Join(by) | Inner(by) | Left(by) | LeftOuter(by) | Right(by) | RightOuter(by) | FullOuter(by)) =
                &join.join_operator
            else {
                continue;
            };
            match by {
                JoinConstraint::On(condition) => self.compare_equalities(condition),
                JoinConstraint::Using(names) => {
                    let names = names.iter().filter_map(|name| name.0.last()?.as_ident());
                    self.lineage.compared.extend(names.map(|name| (name.value.to_lowercase(), ComparedAs::Inferred)));
                }
                JoinConstraint::Natural | JoinConstraint::None => {}
            }
        }
        if let Some(condition) = select.selection.as_ref().filter(|_| select.from.len() + joins().count() > 1) {
            self.compare_equalities(condition);
        }
    }
}

impl Visitor for LineageVisitor {
    type Break = ();

    /// A `UNION` without `ALL` compares the results of all its `SELECT`s.
    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        self.name_union_results(&selects(&query.body));
        let mut pending = vec![(&*query.body, false)];
        while let Some((body, is_distinct)) = pending.pop() {
            match body {
                SetExpr::Select(select) if is_distinct => self.compare_results(select),
                SetExpr::Query(inner) if is_distinct => pending.push((&inner.body, true)),
                SetExpr::SetOperation { left, right, set_quantifier, .. } => {
                    let is_distinct =
                        is_distinct || !matches!(set_quantifier, SetQuantifier::All | SetQuantifier::AllByName);
                    pending.extend([(&**left, is_distinct), (&**right, is_distinct)]);
                }
                _ => {}
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &ast::Select) -> ControlFlow<()> {
        for item in &select.projection {
            let sources = result(item).map(|expr| self.sources(expr));
            if let SelectItem::ExprWithAlias { alias, .. } = item {
                self.lineage
                    .aliases
                    .entry(alias.value.to_lowercase())
                    .or_default()
                    .extend(sources.into_iter().flatten());
            }
        }
        if select.distinct.is_some() || matches!(select.group_by, GroupByExpr::All(_)) {
            self.compare_results(select);
        }
        if let GroupByExpr::Expressions(keys, _) = &select.group_by {
            let by_position = |key: &Expr| match key {
                Expr::Value(at) => {
                    result(select.projection.get(at.to_string().parse::<usize>().ok()?.checked_sub(1)?)?)
                }
                _ => None,
            };
            for key in keys {
                self.compare(by_position(key).unwrap_or(key));
            }
        }
        self.compare_join_keys(select);
        _ = visit_expressions(&select.selection, |expr| {
            match expr {
                Expr::Cast { .. } => self.compare(expr),
                Expr::Like { expr, .. } | Expr::ILike { expr, .. } | Expr::RLike { expr, .. } => {
                    let sources = self.sources(expr).into_iter();
                    self.lineage.compared.extend(sources.map(|(name, _)| (name, ComparedAs::Text)));
                }
                _ => {}
            }
            ControlFlow::<()>::Continue(())
        });
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        match expr {
            Expr::Cast { expr: inner, .. } => {
                self.as_text.insert(&**inner);
                collect_text_sources(expr, &mut |name, _| self.lineage.cast.push(name));
            }
            Expr::Identifier(_) | Expr::CompoundIdentifier(_) if !self.as_text.contains(&std::ptr::from_ref(expr)) => {
                collect_text_sources(expr, &mut |name, _| self.lineage.computed.push(name));
            }
            Expr::Function(function @ ast::Function { args: FunctionArguments::List(list), .. })
                if list.duplicate_treatment == Some(DuplicateTreatment::Distinct)
                    && function.name.to_string().eq_ignore_ascii_case("count") =>
            {
                for argument in arguments(function) {
                    self.compare(argument);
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
        let mut visitor = LineageVisitor::default();
        _ = query.visit(&mut visitor);
        let mut lineage = visitor.lineage;
        for item in selects(&query.body).into_iter().flat_map(|select| &select.projection) {
            match result(item) {
                Some(expr) => collect_text_sources(expr, &mut |name, _| lineage.returned.push(name)),
                None => lineage.returned.push((EVERY_COLUMN.into(), ComparedAs::Inferred)),
            }
        }
        for (column, item) in
            columns.iter().zip(query.body.as_select().into_iter().flat_map(|select| &select.projection))
        {
            if let Some(expr) = result(item) {
                let sources = lineage.aliases.entry(column.to_lowercase()).or_default();
                collect_text_sources(expr, &mut |name, _| sources.push(name));
            }
        }
        lineage
    }

    pub fn texts_in(&self, result: &str) -> Vec<String> {
        let mut names: Vec<_> =
            self.inputs_of([(result.to_lowercase(), ComparedAs::Inferred)]).into_iter().map(|(name, _)| name).collect();
        names.dedup();
        names
    }

    /// The input columns that are compared as text, or are only used through casts of which one is to text. None of them
    /// is computed with.
    pub fn text_columns(&self) -> BTreeSet<String> {
        let (compared, returned) = (self.inputs_of(self.compared.clone()), self.inputs_of(self.returned.clone()));
        let is_uncast = |name: &str| {
            let uncast = |name: &str| (name.to_owned(), ComparedAs::Inferred);
            compared.contains(&uncast(name))
                || returned.contains(&uncast(name))
                || returned.contains(&uncast(EVERY_COLUMN))
        };
        let only_cast = self.inputs_of(self.cast.clone()).into_iter().filter(|(name, _)| !is_uncast(name));
        let texts = only_cast.chain(compared.iter().cloned()).filter(|(_, how)| *how == ComparedAs::Text);
        let computed: HashSet<_> = self.inputs_of(self.computed.clone()).into_iter().map(|(name, _)| name).collect();
        texts.map(|(name, _)| name).filter(|name| !computed.contains(name)).collect()
    }

    /// Follows aliases to the input columns. One that is reached both with and without a cast comes twice.
    fn inputs_of(&self, from: impl IntoIterator<Item = TextSource>) -> BTreeSet<TextSource> {
        let (mut pending, mut reached) = (Vec::from_iter(from), BTreeSet::new());
        while let Some((name, how)) = pending.pop() {
            let parts = self.aliases.get(&name).into_iter().flatten();
            if reached.insert((name, how)) {
                pending.extend(parts.map(|(part, own)| (part.clone(), how.max(*own))));
            }
        }
        // An alias may have the name of a column that it contains.
        reached.retain(|(name, how)| {
            self.aliases.get(name).is_none_or(|parts| parts.iter().any(|(part, own)| part == name && own <= how))
        });
        reached
    }
}
