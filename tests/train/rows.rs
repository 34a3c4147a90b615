//! From files of rows to packed sequences, without a model.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use chrono::NaiveDate;
use serde_json::{Value, json};
use tempfile::tempdir;
use tokenizers::{AddedToken, Tokenizer};

use crate::chats::transformers;
use crate::common::fixture;
use crate::data::epoch::Epoch;
use crate::data::labels::Labeller;
use crate::data::row::Row;
use crate::data::rows::{Rows, TooLong};
use crate::data::template::{DEFAULT, Template};

const PLAIN: &str = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}\
    {{ '<|assistant|>' if add_generation_prompt }}";

/// A token for each character, and four special ones.
fn tokenizer() -> Tokenizer {
    let vocab: Value = (' '..='~').chain("\né".chars()).enumerate().map(|(id, c)| (c.to_string(), id)).collect();
    let json = json!({"model": {"type": "BPE", "vocab": vocab, "merges": []}, "decoder": {"type": "Fuse"}});
    let mut tokenizer: Tokenizer = json.to_string().parse().unwrap();
    tokenizer.add_tokens(&["<s>", "</s>", "<|user|>", "<|assistant|>"].map(|it| AddedToken::from(it, true)));
    tokenizer
}

fn labeller<'a>(tokenizer: &'a Tokenizer, source: &str) -> Labeller<'a> {
    let tokens = BTreeMap::from([("bos_token".into(), "<s>".into()), ("eos_token".into(), "</s>".into())]);
    let (sources, date) = (BTreeMap::from([(DEFAULT.into(), source.into())]), NaiveDate::from_ymd_opt(2031, 2, 3));
    Labeller::new(tokenizer, Template::new(&sources, &tokens, date.unwrap()).unwrap(), &tokens)
}

/// A row's text, and its answers.
fn label(template: &str, row: &str) -> Result<(String, Vec<String>)> {
    let tokenizer = tokenizer();
    let labelled = labeller(&tokenizer, template).label(&Row::parse(&serde_json::from_str(row)?)?)?.remove(0);
    let decode = |ids: &[u32]| tokenizer.decode(ids, false).unwrap();
    Ok((decode(&labelled.ids), labelled.answers.into_iter().map(|answer| decode(&labelled.ids[answer])).collect()))
}

fn chat(turns: &[(&str, &str)]) -> String {
    let messages = Vec::from_iter(turns.iter().map(|(role, content)| json!({"role": role, "content": content})));
    json!({"messages": messages}).to_string()
}

/// The rows of a file with this content, which errors call `rows`.
fn read(content: impl AsRef<[u8]>, seq: usize, too_long: TooLong) -> Result<Rows> {
    let folder = tempdir()?;
    fs::write(folder.path().join("rows"), content)?;
    Rows::open(&[folder.path().join("rows")], &labeller(&tokenizer(), PLAIN), seq, too_long)
}

#[test]
fn a_template_writes_what_transformers_writes() -> Result<()> {
    let [template, row] = ["tools.jinja", "tools.json"].map(|file| fs::read_to_string(fixture("chats").join(file)));
    let template = template?;
    assert_eq!(label(&template, &row?)?.0, transformers()["tools"]);
    let refusal = label(&template, &chat(&[("developer", "a"), ("assistant", "b")])).unwrap_err();
    assert!(refusal.to_string().contains("No developers here"), "{refusal}");
    let dated = format!("{{{{ strftime_now('%d %b %Y') }}}}{PLAIN}");
    assert!(label(&dated, &chat(&[("user", "a"), ("assistant", "b")]))?.0.starts_with("03 Feb 2031<|user|>"));
    Ok(())
}

#[test]
fn only_answers_count_where_a_template_rewrites_earlier_turns() -> Result<()> {
    let row = chat(&[("system", "S"), ("user", "Q"), ("assistant", "hm~é"), ("user", "R"), ("assistant", "so~B")]);
    let prompt = "{% if add_generation_prompt %}<|assistant|>{% endif %}";
    let forgets_reasoning = "{% for m in messages %}<|{{ m.role }}|>\
        {{ m.content if loop.last else m.content.split('~')[-1] }}</s>{% endfor %}";
    let moves_system = "{% for m in messages[1:] %}<|{{ m.role }}|>\
        {{ messages[0].content if m.role == 'user' and loop.revindex < 3 }}{{ m.content }}</s>{% endfor %}";
    let closes_chat = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}\
        {{ bos_token if not add_generation_prompt }}";
    let ends_last_turn_otherwise = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}\
        {{ eos_token if loop.last and m.role == 'assistant' else '<s>' }}{% endfor %}";
    let ends_only_last_turn = ends_last_turn_otherwise.replace("'<s>'", "''");
    for (template, answers) in [
        (ends_last_turn_otherwise, ["hm~é<s>", "so~B</s>"]),
        (&ends_only_last_turn, ["hm~é", "so~B</s>"]),
        (forgets_reasoning, ["é</s>", "so~B</s>"]),
        (moves_system, ["hm~é</s>", "so~B</s>"]),
        (closes_chat, ["hm~é</s>", "so~B</s><s>"]),
    ] {
        assert_eq!(label(&format!("{template}{prompt}"), &row)?.1, answers, "{template}");
    }
    Ok(())
}

#[test]
fn a_generation_prompt_that_a_template_always_writes_is_in_no_answer() -> Result<()> {
    let row = chat(&[("user", "Q"), ("assistant", "A"), ("user", "R"), ("assistant", "B")]);
    // A turn ends with the end token, or with another.
    for (start, end) in [("Hello. ", "</s>\n"), ("<s>", "<|user|>")] {
        let turns =
            format!("{start}{{% for m in messages %}}[[{{{{ m.role }}}}]]{{{{ m.content }}}}{end}{{% endfor %}}");
        let found = label(&format!("{turns}[[assistant]]"), &row)?;
        assert_eq!(found.1, ["A", "B"].map(|answer| format!("{answer}{end}")));
        assert_eq!(found, label(&format!("{turns}{{{{ '[[assistant]]' if add_generation_prompt }}}}"), &row)?);
    }
    Ok(())
}

#[test]
fn every_spelling_gives_the_same_chat() -> Result<()> {
    let text = "<|system|>S</s><|user|>Q</s><|assistant|>A</s><|user|>R\n\nI</s><|assistant|>B</s>";
    let turn = |role: &str, content: Value| json!({"role": role, "content": content});
    let [s, q, a, r, b] = [("system", "S"), ("user", "Q"), ("assistant", "A"), ("user", "R\n\nI"), ("assistant", "B")]
        .map(|(role, content)| turn(role, content.into()));
    let shared = [("human", "Q"), ("gpt", "A"), ("human", "R\n\nI"), ("gpt", "B")]
        .map(|(from, value)| json!({"from": from, "value": value}));
    let in_parts = turn("User", json!([{"type": "text", "text": "R\n"}, {"type": "text", "text": "\nI"}]));
    let unweighted = json!({"role": "assistant", "content": "A", "weight": 0});
    let both = ["A</s>", "B</s>"];
    for (row, answers) in [
        (json!({"messages": [s, q, a, r, b], "prompt": "Q", "text": null, "id": 7}), &both[..]),
        (json!({"messages": [s, q, a, in_parts, b]}), &both),
        (json!({"conversations": shared, "system": "S"}), &both),
        (json!({"system": "S", "history": [["Q", "A"]], "instruction": "R", "input": "I", "output": "B"}), &both),
        (json!({"prompt": [s, q, a, r], "completion": [b]}), &both[1..]),
        (json!({"messages": [s, q, unweighted, r, b]}), &both[1..]),
    ] {
        let found = label(PLAIN, &row.to_string())?;
        assert!(found.0 == text && found.1 == answers, "{row}: {found:?}");
    }
    Ok(())
}

#[test]
fn every_spelling_gives_the_same_pair_and_none_mixes_with_other_rows() -> Result<()> {
    let [s, q, a, b] = [("system", "S"), ("user", "Q"), ("assistant", "A"), ("assistant", "B")]
        .map(|(role, content)| json!({"role": role, "content": content}));
    let pair = json!({"prompt": [s, q], "chosen": [a], "rejected": [b]});
    let expected = read(pair.to_string(), 99, TooLong::Error)?;
    assert!(expected.are_pairs && expected.counted == 4);
    for row in [
        json!({"chosen": [s, q, a], "rejected": [s, q, b]}),
        json!({"prompt": "Q", "chosen": [s, q, a], "rejected": [s, q, b], "messages": [s, q, a]}),
        json!({"system": "S", "prompt": "Q", "chosen": [a], "rejected": [b]}),
        json!({"prompt": [s, q], "chosen": "A", "rejected": "B"}),
    ] {
        assert_eq!(read(row.to_string(), 99, TooLong::Error)?.hash, expected.hash, "{row}");
    }
    let flagged = json!({"messages": [q, a], "chosen": true, "rejected": false});
    assert!(!read(flagged.to_string(), 99, TooLong::Error)?.are_pairs);
    for rows in [format!("{pair}\n{flagged}"), format!("{flagged}\n{pair}")] {
        let message = read(rows, 99, TooLong::Error).err().unwrap().to_string();
        assert!(message.contains("rows:2: ") && message.contains("a run of their own"), "{message}");
    }
    // One long answer takes the whole pair out.
    let long = json!({"prompt": [q], "chosen": "A", "rejected": "B".repeat(99)});
    let dropped = read(format!("{long}\n{pair}"), 99, TooLong::Drop)?;
    assert_eq!((dropped.hash, dropped.dropped), (expected.hash, 1));
    Ok(())
}

#[test]
fn files_as_others_save_them_hold_the_same_rows() -> Result<()> {
    let lines = fs::read_to_string(fixture("chats/rows.jsonl"))?;
    let values: Vec<Value> = lines.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let expected = read(&lines, 99, TooLong::Error)?;
    assert_eq!(expected.lengths.len(), values.len());
    for content in [
        format!("\u{feff}\r\n{}", lines.replace('\n', "\r\n \t\r\n")),
        lines.trim_end().into(),
        json!(values).to_string(),
        format!("\u{feff}{:#}\n", json!(values)),
        values.iter().map(|row| format!("{row:#}\n")).collect(),
        " ".repeat((1 << 16) - 9) + &lines,
    ] {
        assert_eq!(read(&content, 99, TooLong::Error)?.hash, expected.hash, "{}", content.trim());
    }
    assert_ne!(read(lines.replace("yo", "ya"), 99, TooLong::Error)?.hash, expected.hash);

    let folder = tempdir()?;
    fs::create_dir(folder.path().join("b"))?;
    let (first, rest) = lines.split_once('\n').unwrap();
    for (name, content) in [("b/x.JSON", rest), ("a.jsonl", first), ("README.md", "#"), ("._a.jsonl", "\0")] {
        fs::write(folder.path().join(name), content)?;
    }
    let rows = Rows::open(&[folder.path().into()], &labeller(&tokenizer(), PLAIN), 99, TooLong::Error)?;
    assert_eq!(rows.hash, expected.hash);
    Ok(())
}

#[test]
fn a_bad_row_is_named_by_its_file_and_line() {
    let refused = |content: &[u8], cause: &str| {
        let message = format!("{:#}", read(content, 20, TooLong::Error).err().expect(cause));
        assert!(message.contains("rows:3: ") && message.contains(cause), "{message:?} lacks {cause:?}");
    };
    for (row, cause) in [
        (r#"{"text": "a""#, "not valid JSON"),
        (r#""a""#, "must be a JSON object"),
        (r#"{"question": "a", "answer": "b"}"#, r#"["question", "answer"]"#),
        (r#"{"text": 7}"#, "`text` must be a string"),
        (r#"{"text": " "}"#, "`text` is empty"),
        (r#"{"completion": "a"}"#, "`prompt` is missing"),
        (r#"{"instruction": "a", "output": null}"#, "`output` is missing"),
        (r#"{"prompt": "a", "chosen": "b"}"#, "`rejected` is missing"),
        (r#"{"question": "a", "chosen": "b c", "rejected": "b d"}"#, "if `question` is that"),
        (r#"{"chosen": "b", "rejected": "c"}"#, "need a `prompt`"),
        (r#"{"prompt": "a", "chosen": [], "rejected": []}"#, "`chosen` must begin with"),
        (r#"{"messages": "a"}"#, "must be a list"),
        (r#"{"messages": [{"role": "user", "content": [{"type": "image"}]}]}"#, "not text"),
        (&chat(&[("user", "a")]), "no answer"),
        (&chat(&[("user", "a"), ("asistant", "b")]), r#"message 2 of `messages`: its role "asistant""#),
        (r#"{"text": "twenty characters..."}"#, "21 tokens, more than the 20 of --seq (1 of 3 rows"),
    ] {
        refused(format!("{{\"text\": \"a\"}}\r\n\r\n{row}\r\n{{\"text\": \"b\"}}").as_bytes(), cause);
    }
    refused(b"\n\n{\"text\": \"caf\xe9\"}", "UTF-8");
    refused(b"\n\n{\"a\": 1}\n{broken", "its keys are");
    refused(b"[\n{\"text\": \"a\"},\n{\"text\": 1}]", "must be a string");
    refused(b"[\n{\"text\": \"a\"}\n{\"text\": \"b\"}]", "a `,` or `]`");
    refused(b"[\n{\"text\": \"a\"},\n", "the file ends");
}

#[test]
fn long_rows_are_cut_or_dropped_on_request() -> Result<()> {
    let rows = [("ab", "cde"), ("ab", "cdef"), ("abcdef", "g")];
    let rows =
        rows.map(|(prompt, completion)| json!({"prompt": prompt, "completion": completion}).to_string()).concat();
    let (cut, dropped) = (read(&rows, 6, TooLong::Cut)?, read(&rows, 6, TooLong::Drop)?);
    assert_eq!((&cut.lengths[..], cut.counted, cut.cut, cut.dropped), (&[5, 5][..], 8, 1, 1));
    assert_eq!((&dropped.lengths[..], dropped.counted, dropped.cut, dropped.dropped), (&[5][..], 4, 0, 2));
    assert!(read(&rows, 2, TooLong::Cut).is_err_and(|error| error.to_string().contains("no row of")));
    Ok(())
}

#[test]
fn an_epoch_packs_each_row_once_and_wastes_little() {
    let mut random = fastrand::Rng::with_seed(0);
    let lengths = Vec::from_iter((0..5000).map(|_| random.u32(20..400)));
    let sequences = |lengths: &[u32], seed, number| {
        let epoch = Epoch::new(lengths, 4, 512, seed, number);
        Vec::from_iter((0..epoch.steps()).flat_map(|step| epoch.sequences(step, 4, lengths)))
    };
    let packed = sequences(&lengths, 0, 0);
    let mut rows = packed.concat();
    rows.sort();
    assert!(rows.into_iter().eq(0..5000));
    assert!(packed.iter().all(|rows| rows.iter().map(|&row| lengths[row as usize]).sum::<u32>() <= 512));
    let filled = f64::from(lengths.iter().sum::<u32>()) / (packed.len() * 512) as f64;
    assert!(filled > 0.97, "{filled}");
    assert!(packed != sequences(&lengths, 1, 0) && packed != sequences(&lengths, 0, 1));
    // Rows that one sequence could hold are spread over the batch.
    assert_eq!(Vec::from_iter(sequences(&[9; 8], 0, 0).iter().map(Vec::len)), [2; 4]);
}
