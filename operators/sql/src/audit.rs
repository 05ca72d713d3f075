//! Checks a query's syntax tree before its inputs are known: whether it is supported, and whether it holds state.

use std::ops::ControlFlow;

use datafusion_common::utils::datafusion_strsim::levenshtein;
use differential_deltalake_core::error::{Error, error, suggestion};
use sqlparser::ast::*;
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Location, TokenWithSpan};

use crate::clauses::GENERATORS;
use crate::limits::check_size;
use crate::statement::{describe_location, is_keyword};
use crate::translate::aggregates::{WINDOW_FUNCTIONS, aggregates, is_aggregate};
use differential_deltalake_expressions::functions::{FUNCTIONS, VOLATILE};

/// The limit on an expression's depth, and on the numbers of tables and SELECTs. Each bounds a recursion.
const MAX_DEPTH: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct QueryProperties {
    pub holds_state: bool,
    pub drops_rows: bool,
    pub has_wildcard: bool,
    /// The aliases of results, in their original letter case.
    pub aliases: Vec<String>,
    /// Every name in a FROM, in lower case.
    pub relations: Vec<(String, Location)>,
}

struct Audit<'a> {
    tokens: &'a [TokenWithSpan],
    properties: QueryProperties,
    depth: usize,
    selects: usize,
}

type Checked = ControlFlow<Error>;

pub fn audit(query: &Query, tokens: &[TokenWithSpan]) -> differential_deltalake_core::error::Result<QueryProperties> {
    let mut audit = Audit { tokens, properties: QueryProperties::default(), depth: 0, selects: 0 };
    query.visit(&mut audit).break_value().map_or(Ok(()), Err)?;
    check_size(query, tokens[0].span.start).map(|()| audit.properties)
}

/// Functions of Spark or DuckDB that are not offered, with what gives the same answer or why nothing does.
const REPLACEMENTS: &[(&[&str], &str)] = &[
    (&["hash"], "each engine has its own, so use `md5` or `sha256`, which give other values"),
    (&["from_json", "json_transform"], "read each field with `get_json_object`, and cast it"),
    (&["transform", "filter", "list_transform", "list_filter"], "use UNNEST, and then `array_agg`"),
    (&["time_bucket"], "use `date_bin`, and give it the origin of the bins"),
    (&["epoch"], "use `extract(epoch FROM time)`"),
    (&["approx_quantile"], "use `quantile_disc`, which is exact"),
    (&["mode"], "count each value with GROUP BY, and then use `max_by`"),
];

/// The advice for a function that is not offered. A function with a similar name is suggested only for a likely typo.
fn replacement(name: &str) -> String {
    if let Some((_, instead)) = REPLACEMENTS.iter().find(|(names, _)| names.contains(&name)) {
        return instead.to_string();
    }
    let max_edits = if name.len() < 6 { 1 } else { 2 };
    let offered = FUNCTIONS.keys().copied().chain(aggregates()).chain(WINDOW_FUNCTIONS);
    format!("use another{}", suggestion(name, offered.filter(|other| levenshtein(name, other) <= max_edits)))
}

/// What gives the same answer as a clause or a kind of table that is refused.
fn instead_of(what: &str) -> &'static str {
    match what {
        "TOP" | "FETCH beside LIMIT" => "use LIMIT",
        "PREWHERE" => "use WHERE",
        "CONNECT BY" => "use WITH RECURSIVE",
        "the pipe operator" => "use subqueries",
        "PIVOT" => "use an aggregate with FILTER for each column",
        "UNPIVOT" => "use UNION ALL",
        "this modifier of GROUP BY" => "use GROUPING SETS",
        "TABLESAMPLE" => "its rows would change while the input does not, so choose them by a hash of their key",
        "FOR" | "SETTINGS" | "FORMAT" | "SELECT INTO" | "CLUSTER BY" | "DISTRIBUTE BY" | "SORT BY" => "leave it out",
        _ if what.starts_with("a query of more") => "keep a part in a table of its own, with an earlier INSERT",
        _ => "use the name of an input, or a subquery",
    }
}

/// Whether a join only gives each row the items of a list, and so holds no state.
fn only_unnests(join: &Join) -> bool {
    let is_true = |own: &Expr| matches!(own, Expr::Value(own) if own.value == Value::Boolean(true));
    matches!(join.relation, TableFactor::UNNEST { .. })
        && match &join.join_operator {
            JoinOperator::CrossJoin(_) | JoinOperator::Join(_) | JoinOperator::Inner(_) => true,
            JoinOperator::Left(JoinConstraint::On(own)) | JoinOperator::LeftOuter(JoinConstraint::On(own)) => {
                is_true(own)
            }
            _ => false,
        }
}

impl Audit<'_> {
    /// Refuses a construct. `node` is the construct or the first thing after its `keyword`, and gives the position.
    fn refuse(&self, what: &str, keyword: Keyword, node: &impl Spanned, remedy: &str) -> Checked {
        let (span, named) = (node.span(), || {
            self.tokens
                .iter()
                .filter(|token| keyword != Keyword::NoKeyword && is_keyword(token, keyword))
                .map(|token| token.span.start)
        });
        let at = named().rfind(|at| *at <= span.start).or_else(|| named().find(|at| *at >= span.start));
        let at = at.or((span.start.line > 0).then_some(span.start)).unwrap_or(self.tokens[0].span.start);
        ControlFlow::Break(error!(Options, "{}: {what} is not supported; {remedy}", describe_location(at)))
    }

    /// Refuses the first of the `clauses` whose flag says that the query has it.
    fn refuse_any(&self, clauses: &[(bool, &str, Keyword)], node: &impl Spanned) -> Checked {
        let first = |keyword| {
            self.tokens.iter().find(|token| token.span.start >= node.span().start && is_keyword(token, keyword))
        };
        match clauses.iter().find(|(is_there, ..)| *is_there) {
            Some((_, what, keyword)) => match first(*keyword).filter(|_| *keyword != Keyword::NoKeyword) {
                Some(token) => self.refuse(what, *keyword, token, instead_of(what)),
                None => self.refuse(what, *keyword, node, instead_of(what)),
            },
            None => ControlFlow::Continue(()),
        }
    }

    fn body(&mut self, body: &SetExpr) -> Checked {
        match body {
            SetExpr::Select(_) | SetExpr::Query(_) => {}
            SetExpr::Values(_) => self.properties.holds_state = true,
            SetExpr::SetOperation { op, set_quantifier, left, right } => {
                self.properties.holds_state |= *op != SetOperator::Union
                    || !matches!(set_quantifier, SetQuantifier::All | SetQuantifier::AllByName);
                self.body(left)?;
                self.body(right)?;
            }
            other => self.refuse(
                other.to_string().split(' ').next().unwrap_or_default(),
                Keyword::NoKeyword,
                other,
                "use SELECT",
            )?,
        }
        ControlFlow::Continue(())
    }

    fn joins(&mut self, from: &TableWithJoins) -> Checked {
        use JoinOperator::*;
        self.properties.holds_state |= !from.joins.iter().all(only_unnests);
        if let TableFactor::NestedJoin { table_with_joins, .. } = &from.relation {
            self.joins(table_with_joins)?;
        }
        for join in &from.joins {
            if let TableFactor::NestedJoin { table_with_joins, .. } = &join.relation {
                self.joins(table_with_joins)?;
            }
            if !matches!(
                join.join_operator,
                Join(_)
                    | Inner(_)
                    | Left(_)
                    | LeftOuter(_)
                    | Right(_)
                    | RightOuter(_)
                    | FullOuter(_)
                    | CrossJoin(_)
                    | Semi(_)
                    | LeftSemi(_)
                    | Anti(_)
                    | LeftAnti(_)
            ) {
                let text = join.to_string();
                let words = text
                    .split_whitespace()
                    .take_while(|word| !["JOIN", "APPLY"].contains(word))
                    .collect::<Vec<_>>()
                    .join(" ");
                self.refuse(
                    &format!("the {words} join"),
                    Keyword::JOIN,
                    &join.relation,
                    "use an inner, left, right, full, semi or anti join",
                )?;
            }
        }
        ControlFlow::Continue(())
    }

    fn function(&mut self, function: &Function) -> Checked {
        let (name, here) = (function.name.to_string().to_lowercase(), Keyword::NoKeyword);
        let list = if let FunctionArguments::List(list) = &function.args { Some(list) } else { None };
        let has_clauses = !function.within_group.is_empty() || list.is_some_and(|list| !list.clauses.is_empty());
        let is_of_window = WINDOW_FUNCTIONS.contains(&&*name);
        if is_aggregate(&name) || (is_of_window && function.over.is_some() && function.filter.is_none()) {
            self.properties.holds_state = true;
        } else if is_of_window {
            self.refuse(
                &format!("{name} with FILTER, or without OVER,"),
                here,
                &function.name,
                "write `OVER (…)` after it",
            )?;
        } else if VOLATILE.contains(&&*name) {
            self.refuse(
                &format!("the function {name}"),
                here,
                &function.name,
                "its value would change while the inputs do not, so apply it when you read the table, or join an input \
                 that holds the value",
            )?;
        } else if !FUNCTIONS.contains_key(&*name) && !GENERATORS.iter().any(|(own, ..)| *own == name) {
            self.refuse(&format!("the function {name}"), here, &function.name, &replacement(&name))?;
        } else if has_clauses || function.over.is_some() || function.filter.is_some() {
            let what = format!("{name}, which is no aggregate, with ORDER BY, FILTER or OVER");
            self.refuse(&what, here, &function.name, "leave that out")?;
        }
        self.properties.drops_rows |= GENERATORS.iter().any(|(own, ..)| *own == name);
        ControlFlow::Continue(())
    }
}

impl Visitor for Audit<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &Query) -> Checked {
        self.properties.holds_state |= query.limit_clause.is_some()
            || query.fetch.is_some()
            || query.with.as_ref().is_some_and(|with| with.recursive);
        if let Some(fetch) = query.fetch.as_ref().filter(|own| own.with_ties || own.percent) {
            self.refuse("FETCH with TIES or PERCENT", Keyword::FETCH, fetch, "use QUALIFY with `rank` or `ntile`")?;
        }
        let clauses = [
            (
                query.fetch.is_some()
                    && !matches!(query.limit_clause, None | Some(LimitClause::LimitOffset { limit: None, .. })),
                "FETCH beside LIMIT",
                Keyword::FETCH,
            ),
            (!query.locks.is_empty() || query.for_clause.is_some(), "FOR", Keyword::FOR),
            (query.settings.is_some(), "SETTINGS", Keyword::SETTINGS),
            (query.format_clause.is_some(), "FORMAT", Keyword::FORMAT),
            (!query.pipe_operators.is_empty(), "the pipe operator", Keyword::NoKeyword),
        ];
        self.refuse_any(&clauses, query)?;
        self.body(&query.body)
    }

    fn pre_visit_select(&mut self, select: &Select) -> Checked {
        let (groups, has_other_modifier) = match &select.group_by {
            GroupByExpr::All(modifiers) => (true, !modifiers.is_empty()),
            GroupByExpr::Expressions(keys, modifiers) => {
                (!keys.is_empty(), modifiers.len() > 1 || modifiers.contains(&GroupByWithModifier::Totals))
            }
        };
        self.selects += 1;
        let clauses = [
            (self.selects > MAX_DEPTH, "a query of more than 256 SELECTs", Keyword::SELECT),
            (select.top.is_some(), "TOP", Keyword::TOP),
            (select.into.is_some(), "SELECT INTO", Keyword::INTO),
            (select.prewhere.is_some(), "PREWHERE", Keyword::PREWHERE),
            (!select.connect_by.is_empty(), "CONNECT BY", Keyword::CONNECT),
            (has_other_modifier, "this modifier of GROUP BY", Keyword::GROUP),
            (!select.cluster_by.is_empty(), "CLUSTER BY", Keyword::CLUSTER),
            (!select.distribute_by.is_empty(), "DISTRIBUTE BY", Keyword::DISTRIBUTE),
            (!select.sort_by.is_empty(), "SORT BY", Keyword::SORT),
        ];
        self.refuse_any(&clauses, &select.select_token.0)?;
        let properties = &mut self.properties;
        let is_list = |from: &TableWithJoins| matches!(from.relation, TableFactor::UNNEST { .. });
        let has_one_table =
            select.from.split_first().is_some_and(|(first, others)| !is_list(first) && others.iter().all(is_list));
        properties.holds_state |= groups
            || select.having.is_some()
            || !has_one_table
            || !matches!(select.distinct, None | Some(Distinct::All));
        properties.drops_rows |= select.selection.is_some();
        properties.has_wildcard |= select.projection.is_empty()
            || select
                .projection
                .iter()
                .any(|item| matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..)));
        let alias = |item: &SelectItem| {
            if let SelectItem::ExprWithAlias { alias, .. } = item { Some(alias.value.clone()) } else { None }
        };
        properties.aliases.extend(select.projection.iter().filter_map(alias));
        for item in &select.projection {
            if let SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options) = item
                && (options.opt_ilike.is_some() || options.opt_rename.is_some() || options.opt_alias.is_some())
            {
                self.refuse("`*` with ILIKE, RENAME or an alias", Keyword::NoKeyword, item, "list the columns")?;
            }
        }
        select.from.iter().try_for_each(|from| self.joins(from))
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> Checked {
        let what = match factor {
            _ if self.properties.relations.len() >= MAX_DEPTH => "a query of more than 256 tables",
            TableFactor::Table { args: Some(_), .. }
            | TableFactor::Function { .. }
            | TableFactor::TableFunction { .. } => "a table function",
            TableFactor::Table { sample: Some(_), .. } | TableFactor::Derived { sample: Some(_), .. } => "TABLESAMPLE",
            TableFactor::Table { name, with_hints, partitions, version, .. } => match &name.0[..] {
                _ if !with_hints.is_empty() => "WITH (…) before the end of the statement",
                _ if !partitions.is_empty() || version.is_some() => "a table's PARTITION or version",
                [ObjectNamePart::Identifier(name)] => {
                    self.properties.relations.push((name.value.to_lowercase(), name.span.start));
                    return ControlFlow::Continue(());
                }
                _ => "a table's name with a schema",
            },
            TableFactor::Derived { .. } | TableFactor::NestedJoin { .. } => return ControlFlow::Continue(()),
            TableFactor::UNNEST { array_exprs, with_offset: false, .. } if array_exprs.len() == 1 => {
                self.properties.drops_rows = true;
                return ControlFlow::Continue(());
            }
            TableFactor::UNNEST { .. } => "UNNEST of several lists, or WITH OFFSET,",
            TableFactor::Pivot { .. } => "PIVOT",
            TableFactor::Unpivot { .. } => "UNPIVOT",
            _ => "this kind of table",
        };
        self.refuse(what, Keyword::NoKeyword, factor, instead_of(what))
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> Checked {
        self.depth += 1;
        match expr {
            _ if self.depth > MAX_DEPTH => self.refuse(
                "an expression more than 256 deep",
                Keyword::NoKeyword,
                &self.tokens[0],
                "use IN, or parentheses that halve it",
            ),
            Expr::Function(function) => self.function(function),
            Expr::Exists { .. } | Expr::InSubquery { .. } | Expr::Subquery(_) => {
                self.properties.holds_state = true;
                ControlFlow::Continue(())
            }
            Expr::AnyOp { right, .. } | Expr::AllOp { right, .. } if !matches!(**right, Expr::Subquery(_)) => {
                self.refuse("ANY or ALL of a list", Keyword::NoKeyword, expr, "give it `(SELECT unnest(list))`")
            }
            Expr::Value(ValueWithSpan { value: Value::Placeholder(_), .. }) => {
                self.refuse("a parameter", Keyword::NoKeyword, expr, "use a literal")
            }
            _ => ControlFlow::Continue(()),
        }
    }

    fn post_visit_expr(&mut self, _: &Expr) -> Checked {
        self.depth -= 1;
        ControlFlow::Continue(())
    }
}
