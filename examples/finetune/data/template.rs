//! A model's chat template, run as transformers runs it.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::{self, Write};

use anyhow::{Context, Result, anyhow};
use chrono::{NaiveDate, NaiveTime};
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value, context};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

/// The names under which a model keeps its usual template, and one for chats with tools.
pub const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";
const CLOCK: &str = "strftime_now";

pub struct Template {
    environment: Environment<'static>,
    /// The generation prompt, if the template writes that even when it is not asked to.
    unasked_prompt: Option<String>,
    /// All that decides what it writes.
    pub key: String,
}

impl Template {
    /// `tokens` has `bos_token` and its like. A template that asks for the time gets the start of `date`.
    pub fn new(sources: &BTreeMap<String, String>, tokens: &BTreeMap<String, String>, date: NaiveDate) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_filter("string", |value: Value| python_str(&value));
        environment.set_formatter(|output, _, value| output.write_str(&python_str(value)).map_err(invalid));
        environment.add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        environment.add_function(CLOCK, move |format: String| {
            let mut text = String::new();
            write!(text, "{}", date.and_time(NaiveTime::MIN).format(&format)).map(|()| text).map_err(invalid)
        });
        for (name, token) in tokens {
            environment.add_global(name.clone(), token.clone());
        }
        for (name, source) in sources.iter().filter(|(name, _)| [DEFAULT, TOOL_USE].contains(&name.as_str())) {
            let added = environment.add_template_owned(name.clone(), without_generation_tags(source));
            added.map_err(|error| anyhow!("the model's chat template cannot be read: {error}"))?;
        }
        let date = sources.values().any(|source| source.contains(CLOCK)).then_some(date);
        let template = Self { environment, unasked_prompt: None, key: format!("{sources:?} {tokens:?} {date:?}") };
        Ok(Self { unasked_prompt: template.find_unasked_prompt(tokens), ..template })
    }

    /// Compares a short chat with one that goes on. Say that they part within the header that follows the answer:
    /// `A<end><start>assistant` and `A<end><start>user`. The answer's turn ends with the end token and the blanks after it.
    /// If `<end>` is another token, the header is known by `<start>`, with which the chat's first turn begins too.
    fn find_unasked_prompt(&self, tokens: &BTreeMap<String, String>) -> Option<String> {
        let turns =
            [("user", "Q"), ("assistant", "A"), ("user", "R")].map(|(role, content)| context! { role, content });
        let render = |count: usize, prompts| self.render(&turns[..count], &Value::from(()), prompts).ok();
        let (question, answered, continued) = (render(1, true)?, render(2, false)?, render(3, false)?);
        if render(1, false)? != question {
            return None;
        }
        let (parting, _) = answered.char_indices().zip(continued.chars()).find(|((_, a), b)| a != b)?.0;
        let shared = answered[..parting].strip_prefix(&question)?;
        let opening = tokens.get("bos_token").and_then(|bos| question.strip_prefix(bos)).unwrap_or(&question);
        let in_header = match tokens.get("eos_token").and_then(|eos| shared.rsplit_once(eos)) {
            Some((_, rest)) => rest.trim_start(),
            None => shared
                .char_indices()
                .map(|(start, _)| &shared[start..])
                .find(|end| opening.starts_with(end))
                .unwrap_or(""),
        };
        let header = &answered[parting - in_header.len()..];
        question.ends_with(header).then(|| header.into())
    }

    /// Whether the model has a template for chats without tools.
    pub fn exists(&self) -> bool {
        self.environment.get_template(DEFAULT).is_ok()
    }

    /// With `prompts`, the text ends with the generation prompt, which begins the assistant's next turn.
    pub fn render(&self, messages: &[Value], tools: &Value, prompts: bool) -> Result<String> {
        let for_tools = self.environment.get_template(TOOL_USE).ok().filter(|_| !tools.is_none());
        let template = for_tools.or_else(|| self.environment.get_template(DEFAULT).ok()).context(
            "the model has no chat template; take an instruction model, put a chat_template.jinja into the model's \
             folder, or write rows with `prompt` and `completion`",
        )?;
        let variables = context! {
            messages => Value::from(messages.to_vec()),
            tools,
            documents => (),
            add_generation_prompt => prompts,
        };
        let text = template.render(variables);
        let text = text.map_err(|error| anyhow!("the model's chat template refuses the chat: {error}"))?;
        let unasked = self.unasked_prompt.as_ref().filter(|_| !prompts);
        Ok(unasked.and_then(|prompt| text.strip_suffix(prompt)).map(str::to_owned).unwrap_or(text))
    }
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// transformers adds a `generation` block to Jinja, which writes its body.
fn without_generation_tags(source: &str) -> String {
    let mut source = source.to_owned();
    for open in ["{%", "{% ", "{%-", "{%- "] {
        source = source.replace(&format!("{open}generation"), &format!("{open}if true"));
        source = source.replace(&format!("{open}endgeneration"), &format!("{open}endif"));
    }
    source
}

/// Python's `str`, by which some templates write tools and their arguments.
fn python_str(value: &Value) -> String {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::None => "None".into(),
        ValueKind::Bool => if value.is_true() { "True" } else { "False" }.into(),
        ValueKind::Seq => format!("[{}]", Vec::from_iter(items().map(|item| python_repr(&item))).join(", ")),
        ValueKind::Map => {
            let entry =
                |key| format!("{}: {}", python_repr(&key), python_repr(&value.get_item(&key).unwrap_or_default()));
            format!("{{{}}}", Vec::from_iter(items().map(entry)).join(", "))
        }
        _ => value.to_string(),
    }
}

fn python_repr(value: &Value) -> String {
    let Some(text) = value.as_str() else { return python_str(value) };
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |c: char| match c {
        '\\' | '\n' | '\r' | '\t' => c.escape_default().to_string(),
        _ if c == quote => format!("\\{c}"),
        _ => c.to_string(),
    };
    format!("{quote}{}{quote}", String::from_iter(text.chars().map(escape)))
}

/// Python's `json.dumps`. Jinja's own filter escapes for HTML, and so gives other tokens.
fn to_json(value: Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(invalid("tojson cannot ensure_ascii"));
    }
    options.assert_all_used()?;
    let mut json = Vec::new();
    let written = match indent.map(|width| vec![b' '; width]) {
        Some(indent) => {
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(&indent)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    };
    written.map_err(invalid)?;
    String::from_utf8(json).map_err(invalid)
}

/// JSON on one line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: Write + ?Sized>(&mut self, writer: &mut W, is_first: bool) -> io::Result<()> {
        writer.write_all(if is_first { b"" } else { b", " })
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, writer: &mut W, is_first: bool) -> io::Result<()> {
        self.begin_array_value(writer, is_first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
