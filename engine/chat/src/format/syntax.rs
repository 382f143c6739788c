//! The grammar of one request's reply. One graph both constrains it and parses it, so the two cannot disagree.

use numaserve_llama::{ReplyParser, Token};
use numaserve_protocol::{ChatOptions, ErrorDetail, FunctionCall, Message, ToolChoice};

use super::native::{Layout, Outline};
use super::reader::ReplyReader;
use super::template::{Applied, Inputs};
use super::{ChatFormat, generic};
use crate::grammar::{CallLimits, Constraint, Id, Node, Peg, Recognizer, State, Vocabulary, tag};
use crate::schema::{Compiler, Order, Schema};

/// A node is held here and in llama.cpp's parser.
const BYTES_PER_NODE: usize = 400;

pub struct Syntax {
    peg: Peg,
    pub(super) parser: ReplyParser,
    pub(super) generation_prompt: String,
    /// Texts that end the reply, as its last token would.
    pub stops: Vec<String>,
    /// The grammar's literals and delimiters, joined.
    pub markup: String,
    reasoning_budget: Option<usize>,
    /// Those that may be called.
    tools: Vec<(String, Schema)>,
    answer: Option<Schema>,
    calls: CallLimits,
    must_write: bool,
    must_call: bool,
    strict_tools: Vec<String>,
    /// About how much memory it takes.
    pub(super) bytes: usize,
}

impl Syntax {
    pub(super) fn new(
        format: &ChatFormat,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<Self, ErrorDetail> {
        let ChatFormat { abilities, .. } = format;
        let thinking = format.thinking(options)?;
        let (tools, answer) = Compiler::with(|compiler| compile(compiler, options, abilities.native_calls))?;
        let is_required = options.tool_choice == ToolChoice::Required;
        let must_write = is_required || answer.is_some();

        let messages = format.adapt(messages.into(), &[]);
        let inputs = thinking.inputs(&messages);
        let plain = format.apply(inputs)?;
        // Our own grammars are set in the template's, unless that has nothing to add.
        let frame = Some(&plain).filter(|_| abilities.thinks || abilities.native_calls.is_some());
        let mut mapper = plain.mapper;
        let mut with_calls = || -> Result<Peg, ErrorDetail> {
            let Some(layout) = abilities.native_calls else {
                let names = Vec::from_iter(tools.iter().map(|(name, _)| name.as_str()));
                mapper = generic::MAPPER;
                return Ok(framed(frame, |peg| generic::reply(peg, &names, must_write)));
            };
            let outline = Outline::of(&tools, layout);
            let tool_choice = if must_write { ToolChoice::Required } else { ToolChoice::Auto };
            let applied = format.apply(Inputs { tools: &outline.tools, tool_choice, ..inputs })?;
            let mut peg = applied.peg();
            outline.finish(&mut peg);
            if must_write {
                // Or a model that would rather talk could do so to the end of the context.
                peg.replace_tagged(tag::CONTENT, |peg| peg.add(Node::Space));
            }
            mapper = applied.mapper;
            Ok(peg)
        };
        let with_answer = || -> Result<Peg, ErrorDetail> {
            let own = format.apply(Inputs { json_schema: r#"{"type": "object"}"#, ..inputs })?.peg();
            let has_place = own.find(own.root, |node| matches!(node, Node::Schema { .. })).is_some();
            Ok(if has_place && frame.is_some() { own } else { framed(frame, answer_in_json) })
        };
        let has_calls = !tools.is_empty() && (options.tool_choice != ToolChoice::None || answer.is_none());
        let has_answer = answer.is_some() && !is_required;
        let mut peg = match (has_calls, has_answer) {
            (false, false) => plain.peg(),
            (false, true) => with_answer()?,
            (true, false) => with_calls()?,
            (true, true) => with_calls()?.or_else(with_answer()?),
        };
        let is_unframed = frame.is_none() && (has_calls || has_answer);
        let parser = ReplyParser::new(mapper, &serde_json::json!(peg).to_string());
        let schemas = tools.iter().map(|(_, schema)| schema).chain(&answer);
        let strict_tools = options.tools.iter().filter(|tool| tool.function.strict);
        let syntax = Self {
            bytes: BYTES_PER_NODE * peg.nodes.len() + schemas.map(|schema| schema.bytes).sum::<usize>(),
            strict_tools: strict_tools.map(|tool| tool.function.name.clone()).collect(),
            must_call: is_required,
            parser: parser.map_err(|error| ErrorDetail::server(error.to_string()))?,
            markup: String::from_iter(peg.texts_mut().map(|text| text.as_str())),
            peg,
            generation_prompt: if is_unframed { String::new() } else { plain.generation_prompt },
            stops: plain.stops,
            reasoning_budget: thinking.budget.filter(|_| abilities.thinks),
            tools,
            answer,
            calls: match options.tool_choice {
                ToolChoice::None => CallLimits::None,
                _ if options.parallel_tool_calls => CallLimits::Any,
                _ => CallLimits::One,
            },
            must_write,
        };
        if syntax.is_constrained() && syntax.recognizer().is_none() {
            let message = "the reply cannot be constrained, because the chat template begins it in a way that its own parser rejects";
            return Err(ErrorDetail::invalid(message).with_param("messages"));
        }
        Ok(syntax)
    }

    fn is_constrained(&self) -> bool {
        self.must_write || !self.tools.is_empty() || self.reasoning_budget.is_some()
    }

    pub(super) fn may_call(&self) -> bool {
        !self.tools.is_empty()
    }

    /// With the state in which the prompt leaves it. `None` if the model is free.
    pub(crate) fn recognizer(&self) -> Option<(Recognizer, State)> {
        self.is_constrained().then_some(())?;
        let names = Vec::from_iter(self.tools.iter().map(|(name, _)| name.as_str()));
        let schemas = self.tools.iter().map(|(_, schema)| schema).chain(&self.answer);
        let matchers = schemas.map(Schema::matcher).collect();
        let mut recognizer = Recognizer::new(&self.peg, &names, matchers, self.calls, self.must_write);
        let start = recognizer.start();
        recognizer.after_text(&start, self.generation_prompt.as_bytes()).map(|state| (recognizer, state))
    }

    /// `markers` are the control tokens that it must see. `None` if the model is free.
    pub fn constraint<'a>(&self, vocabulary: &'a Vocabulary, markers: &'a [Token]) -> Option<Constraint<'a>> {
        Some(Constraint::new(vocabulary, markers, self.recognizer()?, self.reasoning_budget))
    }

    pub fn reader<'a>(&'a self, stops: &'a [String]) -> ReplyReader<'a> {
        ReplyReader::new(self, stops)
    }

    /// Checks what the client got, which the parser made, against the tool's schema.
    pub(crate) fn is_valid(&self, call: &FunctionCall) -> bool {
        self.tools.iter().any(|(name, schema)| *name == call.name && schema.matches(&call.arguments))
    }

    /// An invalid call of a strict tool is an error.
    pub fn count_invalid<'a>(
        &self,
        calls: impl IntoIterator<Item = &'a FunctionCall>,
    ) -> Result<u64, ErrorDetail> {
        let mut count = 0;
        for call in calls.into_iter().filter(|call| !self.is_valid(call)) {
            if self.strict_tools.contains(&call.name) {
                let message = format!(
                    "the model's call of the strict tool `{}` does not match its schema; ask again",
                    call.name
                );
                return Err(ErrorDetail::server(message).with_code("invalid_tool_call"));
            }
            count += 1;
        }
        Ok(count)
    }

    /// Whether a reply that nothing constrained has any call that is required, and matches any format.
    pub fn is_satisfied_by(&self, content: &str, has_call: bool) -> bool {
        (has_call || !self.must_call)
            && self.answer.as_ref().is_none_or(|schema| schema.matches(content.trim()))
    }
}

/// The grammar of `frame` with `content` in place of its own, or else `content` alone.
fn framed(frame: Option<&Applied>, mut content: impl FnMut(&mut Peg) -> Id) -> Peg {
    let mut peg = frame.map(Applied::peg).unwrap_or_default();
    match frame {
        Some(_) => peg.replace_tagged(tag::CONTENT, content),
        None => peg.root = content(&mut peg),
    }
    peg
}

fn answer_in_json(peg: &mut Peg) -> Id {
    let child = generic::json_value(peg);
    let json = peg.add(Node::Schema { child, name: "answer".into(), raw: false });
    peg.tagged(tag::CONTENT, json)
}

type Compiled = (Vec<(String, Schema)>, Option<Schema>);

fn compile(
    compiler: &Compiler,
    options: &ChatOptions,
    native: Option<Layout>,
) -> Result<Compiled, ErrorDetail> {
    let refused =
        |param: &str, message| ErrorDetail::invalid(message).with_param(param).with_code("invalid_schema");
    let mut tools = Vec::new();
    // Without a format of its own, a model that is to call nothing is shown no tools.
    let is_shown = native.is_some() || options.tool_choice != ToolChoice::None;
    for (index, tool) in options.tools.iter().enumerate().filter(|_| is_shown) {
        let function = &tool.function;
        if options.allowed_tools.as_ref().is_none_or(|allowed| allowed.contains(&function.name)) {
            let order = if native == Some(Layout::Sorted) { Order::Any } else { Order::Declared };
            let (kind, schema) = match options.text_grammars.get(&function.name) {
                Some(grammar) => ("grammar", compiler.text_arguments(&function.parameters, grammar)),
                None => ("schema", compiler.arguments(&function.parameters, function.strict, order)),
            };
            let schema = schema.map_err(|complaint| {
                let message = format!("the {kind} of the tool `{}` {complaint}", function.name);
                refused(&format!("tools[{index}].function.parameters"), message)
            })?;
            tools.push((function.name.clone(), schema));
        }
    }
    let order = if options.is_schema_strict { Order::Declared } else { Order::Any };
    let answer = options.json_schema.as_ref().map(|schema| compiler.answer(schema, order)).transpose();
    let answer = answer.map_err(|complaint| format!("the schema in `response_format` {complaint}"));
    Ok((tools, answer.map_err(|message| refused("response_format", message))?))
}
