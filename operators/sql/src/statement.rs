//! The query of one INSERT statement: its tokens, its inputs, and the names of its results.
//!
//! Delta ignores letter case in names and DataFusion does not. So DataFusion is given every name in lower case, and the
//! results get their original case back afterwards.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use datafusion_sql::parser::Statement as Planned;
use datafusion_sql::resolve::resolve_table_references;
use differential_deltalake_connectors::{PlannedQuery, Query};
use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::row::schema::{self, ByName, position, same_name};
use sqlparser::ast::{self, Expr, Ident, SelectItem, SetExpr, TableFactor, VisitMut, VisitorMut};
use sqlparser::keywords::Keyword::{self, AS, INNER, OUTER};
use sqlparser::tokenizer::{Location, Token, TokenWithSpan};

use crate::audit::{QueryProperties, audit};
use crate::compile::compile;
use crate::dataflow::Plan;
use crate::lineage::Lineage;
use crate::parse::parse;
use crate::plan_node::{PlanNode, PlanNodes};
use crate::planner;
use crate::step::{Step, is_stored_as_text};
use crate::with_large_stack;

/// Marks a generated name, so that it cannot hide a column or a table.
pub const GENERATED: char = '\0';

/// A unique alias for the result at position `at`, which is stored as `name`.
pub fn generated_alias(at: usize, name: &str) -> Ident {
    Ident::with_quote('"', format!("{at}{GENERATED}{name}"))
}

pub fn describe_location(at: Location) -> String {
    format!("line {}, column {}", at.line, at.column)
}

pub fn is_keyword(token: &TokenWithSpan, keyword: Keyword) -> bool {
    matches!(&token.token, Token::Word(word) if word.keyword == keyword)
}

/// Turns a parser's message into an error, at the position that the message names or else at `at`.
pub fn syntax_error(cause: &str, at: Location) -> Error {
    let cause =
        cause.trim_start_matches("ParserError(\"").trim_end_matches("\")").trim_start_matches("sql parser error: ");
    // The parser would print an operator that it does not know as a Rust value.
    let cause = match (cause.strip_prefix("No infix parser for token "), cause.rfind(" at Line: ")) {
        (Some(token), Some(position)) => {
            let operator = match token.split('"').nth(1).map(|word| word.trim_end_matches('\\').to_uppercase()) {
                Some(word) if word == "DIV" => "DIV is not supported, but `a // b` is".into(),
                Some(word) => format!("{word} is not supported as an operator"),
                None => "this operator is not supported".into(),
            };
            operator + &cause[position..]
        }
        _ => cause.into(),
    };
    let (cause, position) = split_position(&cause, at);
    error!(Options, "{position}: {cause}; correct the SQL")
}

/// Splits a parser's message into its cause and its position. A message that names none gets the position `at`.
pub fn split_position(message: &str, at: Location) -> (&str, String) {
    match message.trim_end_matches("\")").rsplit_once(" at Line: ") {
        Some((cause, own)) => (cause, format!("line {}", own.to_lowercase().replace(':', ""))),
        None => (message, describe_location(at)),
    }
}

pub struct Statement {
    tokens: Vec<TokenWithSpan>,
    /// The names that `INSERT INTO table (…)` gives the results.
    columns: Vec<String>,
    at: Location,
    pub properties: QueryProperties,
    /// The names of the inputs in lower case, each with the position of its first use.
    pub inputs: Vec<(String, Location)>,
    /// For each top-level SELECT, the input columns that it passes through unchanged.
    passed: Vec<PassedColumns>,
    lineage: Lineage,
}

/// Pairs of a result's name and the input column that it copies. `None` stands for `*`, which copies every column.
type PassedColumns = Option<Vec<(String, String)>>;

fn passed(body: &SetExpr, all: &mut Vec<PassedColumns>) {
    let column = |expr: &Expr| match expr {
        Expr::Identifier(name) => Some(name.value.clone()),
        Expr::CompoundIdentifier(parts) if parts.len() == 2 => Some(parts[1].value.clone()),
        _ => None,
    };
    let name = |item: &SelectItem| match item {
        SelectItem::UnnamedExpr(expr) => column(expr).map(|name| (name.clone(), name)),
        SelectItem::ExprWithAlias { expr: expr @ Expr::Identifier(_), alias } => {
            Some((alias.value.clone(), column(expr)?))
        }
        _ => None,
    };
    match body {
        SetExpr::Select(select)
            if select.lateral_views.is_empty()
                && matches!(&select.from[..], [from] if from.joins.is_empty() && matches!(from.relation, TableFactor::Table { .. })) =>
        {
            let has_all = select.projection.iter().any(|item| {
                matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..))
                    && item.to_string().ends_with('*')
            });
            all.push((!has_all).then(|| select.projection.iter().filter_map(name).collect()));
        }
        SetExpr::SetOperation { left, right, .. } => {
            passed(left, all);
            passed(right, all);
        }
        _ => all.push(Some(Vec::new())),
    }
}

/// Gives each unnamed result a name that every Delta reader accepts: `sum(a * b)` becomes `sum_a_b`.
fn name_expressions(body: &mut SetExpr) {
    match body {
        SetExpr::Select(select) => {
            for (at, item) in select.projection.iter_mut().enumerate() {
                if let SelectItem::UnnamedExpr(expr) = item
                    && !matches!(expr, Expr::Identifier(_))
                {
                    let text = if let Expr::CompoundIdentifier(parts) = expr {
                        parts[parts.len() - 1].value.clone()
                    } else {
                        expr.to_string()
                    };
                    let words: Vec<_> = text
                        .split(|c: char| !c.is_alphanumeric() && c != '_')
                        .filter(|word| !word.is_empty())
                        .collect();
                    let name = if matches!(expr, Expr::CompoundIdentifier(_)) { text.clone() } else { words.join("_") };
                    let alias = generated_alias(at, &name.to_lowercase());
                    *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
                }
            }
        }
        SetExpr::Query(query) => name_expressions(&mut query.body),
        SetExpr::SetOperation { left, set_quantifier, .. } if !set_quantifier.to_string().contains("NAME") => {
            name_expressions(left)
        }
        _ => {}
    }
}

/// Gives the result `struct.field` the name `field`, in subqueries too.
struct FieldNamer;

impl VisitorMut for FieldNamer {
    type Break = ();

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<()> {
        for item in &mut select.projection {
            if let SelectItem::UnnamedExpr(Expr::CompoundIdentifier(parts)) = item
                && let Some(field) = parts.last().filter(|last| last.quote_style == Some('`'))
            {
                let alias = Ident::with_quote('"', field.value.to_lowercase());
                *item = SelectItem::ExprWithAlias { alias, expr: Expr::CompoundIdentifier(parts.clone()) };
            }
        }
        ControlFlow::Continue(())
    }
}

fn nested_names<'a>(data_type: &'a DataType, names: &mut HashMap<String, &'a String>) {
    if let DataType::List(item) = data_type {
        nested_names(item.data_type(), names);
    } else if let DataType::Struct(fields) = data_type {
        for field in fields {
            names.insert(field.name().to_lowercase(), field.name());
            nested_names(field.data_type(), names);
        }
    }
}

impl Statement {
    pub fn new(tokens: Vec<TokenWithSpan>, columns: Vec<String>, at: Location) -> Result<Self> {
        let query = parse(tokens.clone(), at)?;
        let (properties, mut passing) = (audit(&query, &tokens)?, Vec::new());
        if properties.holds_state || query.with.is_some() || !columns.is_empty() {
            passing.push(Some(Vec::new()));
        } else {
            passed(&query.body, &mut passing);
        }
        let lineage = Lineage::of(&query, &columns);
        let mut statement = Self { tokens, columns, at, properties, inputs: Vec::new(), passed: passing, lineage };
        let query = Planned::Statement(ast::Statement::Query(statement.query(&[])?).into());
        let (tables, _) = resolve_table_references(&query, true).map_err(|cause| syntax_error(&cause.message(), at))?;
        let first =
            |name: &str| statement.properties.relations.iter().find(|(own, _)| own == name).map_or(at, |(_, at)| *at);
        statement.inputs = tables.iter().map(|table| (table.table().into(), first(table.table()))).collect();
        Ok(statement)
    }

    /// Whether it is `SELECT * FROM input`.
    pub fn is_plain_copy(&self) -> bool {
        self.tokens.len() == 4 && self.passed == [None] && self.inputs.len() == 1
    }

    /// Parses the query with every name in lower case, except that a struct's field is spelled as in the input.
    fn query(&self, inputs: &[SchemaRef]) -> Result<Box<ast::Query>> {
        let (mut tokens, mut nested) = (self.tokens.clone(), HashMap::new());
        for field in inputs.iter().flat_map(|input| input.fields()) {
            nested_names(field.data_type(), &mut nested);
        }
        let is_table = |name: &str| {
            !inputs.iter().any(|input| position(input.fields(), name).is_some()) && !nested.contains_key(name)
        };
        for at in 0..tokens.len() {
            let owner =
                at.checked_sub(2).filter(|_| tokens[at - 1].token == Token::Period).map(|owner| &tokens[owner].token);
            let is_nested = match owner {
                Some(Token::Word(owner)) => !is_table(&owner.value.to_lowercase()),
                other => other == Some(&Token::RParen),
            };
            if let Token::Word(word) = &mut tokens[at].token {
                word.value = word.value.to_lowercase();
                if let Some(name) = nested.get(&word.value).filter(|_| is_nested) {
                    (word.value, word.quote_style, word.keyword) = (name.to_string(), Some('`'), Keyword::NoKeyword);
                }
            }
        }
        let mut query = parse(tokens, self.at)?;
        name_expressions(&mut query.body);
        _ = VisitMut::visit(&mut query, &mut FieldNamer);
        Ok(query)
    }

    /// A result's name in the letter case of its alias, or else of the input column.
    fn original_case(&self, name: &str, inputs: &[SchemaRef]) -> String {
        let name = name.rsplit_once(GENERATED).map_or(name, |(_, name)| name);
        let of_inputs = inputs.iter().flat_map(|input| input.flattened_fields()).map(|field| field.name());
        self.properties
            .aliases
            .iter()
            .chain(of_inputs)
            .find(|own| same_name(own, name))
            .map_or(name.into(), String::clone)
    }

    /// A numeric result takes the type of its column in `table`, and the plan fails on a value that this type would
    /// change. One that is text there, or a new one of `keys`, keeps its file's text.
    pub fn compile(
        self: &Arc<Self>,
        inputs: &[SchemaRef],
        table: Option<&Fields>,
        keys: &[String],
        input_bytes: &[u64],
    ) -> Result<Plan> {
        with_large_stack(|| {
            let named: Vec<_> = self.inputs.iter().map(|(name, _)| name.as_str()).zip(inputs.iter().cloned()).collect();
            let table = table.map(ByName::new);
            let stored_type = |name: &str| table.as_ref().and_then(|table| Some(table.field(name)?.data_type()));
            let name =
                |at: usize, own: &str| self.columns.get(at).cloned().unwrap_or_else(|| self.original_case(own, inputs));
            let wants_text = |at: usize, own: &str, is_fractional: bool| {
                let name = name(at, own);
                stored_type(&name)
                    .map_or_else(|| is_fractional && keys.iter().any(|key| same_name(key, &name)), DataType::is_string)
            };
            let (relations, names) = planner::plan(self.query(inputs)?, &named, input_bytes, wants_text)?;
            let results = &relations.root.fields;
            if !self.columns.is_empty() && self.columns.len() != results.len() {
                bail!(
                    Options,
                    "INSERT names {} columns, and the query gives {}; make them agree",
                    self.columns.len(),
                    results.len()
                );
            }
            let field = |(at, result): (usize, &Arc<Field>)| {
                let name = name(at, &names[at]);
                let (own, stored) = (result.data_type(), stored_type(&name));
                Field::new(
                    name,
                    stored
                        .filter(|stored| {
                            own.is_null() || (own.is_numeric() && stored.is_numeric()) || is_stored_as_text(own, stored)
                        })
                        .unwrap_or(own)
                        .clone(),
                    true,
                )
            };
            let PlanNodes { root, shared } = compile(&relations)?;
            let schema: Arc<Schema> = schema::stored(&results.iter().enumerate().map(field).collect())?.into();
            let nodes = PlanNodes { root: PlanNode::Step(root.into(), Step::Store(schema.clone())), shared };
            Ok(Plan { statement: self.clone(), inputs: inputs.into(), relations, nodes, schema })
        })
    }
}

/// The query without comments, layout and letter case. A table stores this to recognize the query that wrote it.
impl std::fmt::Display for Statement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.columns.iter().try_for_each(|column| write!(f, "{} ", column.to_lowercase()))?;
        self.tokens.iter().try_for_each(|token| match &token.token {
            // These change nothing, and need not cost a view its state.
            Token::Word(word) if self.holds_state() && [AS, INNER, OUTER].contains(&word.keyword) => Ok(()),
            Token::Word(word) => write!(f, "{} ", word.value.to_lowercase()),
            other => write!(f, "{other} "),
        })
    }
}

impl Query for Statement {
    fn holds_state(&self) -> bool {
        self.properties.holds_state
    }

    fn drops_rows(&self) -> bool {
        self.properties.drops_rows
    }

    fn source_of(&self, column: &str) -> Option<String> {
        let source = |passed: &PassedColumns| match passed {
            Some(results) => {
                results.iter().find(|(result, _)| same_name(result, column)).map(|(_, source)| source.clone())
            }
            // Beside `*`, an alias names something that is computed.
            None => (!self.properties.aliases.iter().any(|alias| same_name(alias, column))).then(|| column.into()),
        };
        let first = source(self.passed.first()?)?;
        self.passed.iter().all(|passed| source(passed).is_some_and(|own| same_name(&own, &first))).then_some(first)
    }

    fn texts_in(&self, column: &str) -> Vec<String> {
        self.lineage.texts_in(column)
    }

    fn computes_with(&self, column: &str) -> bool {
        self.lineage.computes_with(column)
    }

    fn input_name(&self, nth: usize) -> &str {
        &self.inputs[nth].0
    }

    fn plan(
        self: Arc<Self>,
        inputs: Vec<SchemaRef>,
        table: Option<Fields>,
        keys: &[String],
        input_bytes: &[u64],
    ) -> Result<Box<dyn PlannedQuery>> {
        Ok(Box::new(self.compile(&inputs, table.as_ref(), keys, input_bytes)?))
    }
}
