//! Generates a token at a time, and prints the text as it is made.

use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::Result;
use serde_json::Value;
use tch::Tensor;

use super::text_stream::TextStream;
use crate::models::cache::Cache;
use crate::models::model::Model;
use crate::training::job::Job;

/// Answers the job's request, if it has one. Every rank calls this, and the one that `prints` writes the text.
pub fn generate(job: &Job, model: &dyn Model, prints: bool, should_stop: impl Fn() -> Result<bool>) -> Result<()> {
    let Some(request) = &job.inputs.request else { return Ok(()) };
    let (args, config) = (&job.args, &job.pretrained.config);
    let _guard = tch::no_grad_guard();
    tch::manual_seed(args.seed as i64);
    let mut stream = TextStream::new(&job.inputs.tokenizer, if request.is_chat { &[] } else { &request.prompt });
    let show = |text: &str| if prints && !args.json { print_now(text) } else { Ok(()) };
    if let Some(note) = request.note.as_ref().filter(|_| prints) {
        eprintln!("note: {note}");
    }
    show(&request.heading)?;

    let (mut tokens, mut cache, mut completion) = (request.prompt.clone(), Cache::default(), String::new());
    let mut input = Tensor::from_slice(&tokens).unsqueeze(0).f_to_device(model.head().device())?;
    let (start, mut first, mut count) = (Instant::now(), 0.0, 0);
    let mut outgrows_positions = false;
    while count < request.max_new_tokens && !should_stop()? {
        outgrows_positions = tokens.len() as i64 > config.positions();
        if outgrows_positions && config.has_learned_positions() {
            break;
        }
        let logits = args.precision.apply(|| model.next_logits(&input, &mut cache));
        input = request.sampling.choose(&request.bans.apply(logits, &tokens)?, &tokens)?;
        let token = i64::try_from(&input)?;
        tokens.push(token);
        let piece = stream.push(token)?;
        show(&piece)?;
        completion += &piece;
        count += 1;
        if count == 1 {
            first = start.elapsed().as_secs_f64();
        }
        if request.end_tokens.contains(&token) {
            break;
        }
    }
    let (rest, later) = (stream.rest()?, start.elapsed().as_secs_f64() - first);
    show(&format!("{rest}\n"))?;
    if !prints {
        return Ok(());
    }
    if outgrows_positions {
        eprintln!("warning: the text has outgrown the {} tokens that {} takes", config.positions(), args.model);
    }
    if args.json {
        writeln!(stdout(), r#"{{"completion": {}}}"#, Value::from(completion + &rest))?;
    } else if count > 1 && args.generation.prompt.is_some() {
        eprintln!("{count} tokens: {first:.2} s for the first, then {:.2} ms each", 1e3 * later / (count - 1) as f64);
    }
    Ok(())
}

fn print_now(text: &str) -> Result<()> {
    // A model can emit control characters, which a terminal would obey.
    let text = text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "\u{fffd}");
    let mut output = stdout().lock();
    output.write_all(text.as_bytes())?;
    Ok(output.flush()?)
}
