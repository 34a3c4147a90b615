//! Generation in the example, against the tokens that `scripts/reference-losses` has recorded of transformers.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use tch::Tensor;
use tch::nn::VarStore;
use tch_dtensor::simulate;
use tempfile::TempDir;
use tokenizers::Tokenizer;

use crate::chats::chat_workspace;
use crate::command::{assert_refused, bare_command, workspace, workspace_of};
use crate::common::{config_json, device, fill, fixture, whole};
use crate::example_generation::sampling::Sampling;
use crate::example_generation::text_stream::TextStream;
use crate::example_models::cache::Cache;
use crate::lora::with_adapter;
use crate::model::{Config, Model};
use crate::models::edited;
use crate::plans;

/// A letter for each token of the tiny models.
const LETTERS: &str = "_ \n'?.abcdefghijklmnopqrstuvwxyzABCDE";
const PROMPT: &str = "a day?";
const GREEDY: Sampling = Sampling { temperature: 0.0, top_k: None, top_p: 1.0, min_p: 0.0, repetition_penalty: 1.0 };

fn recorded(section: &str) -> Value {
    serde_json::from_slice::<Value>(&fs::read(fixture("generation.json")).unwrap()).unwrap()[section].take()
}

fn transformers(section: &str) -> BTreeMap<String, Vec<i64>> {
    serde_json::from_value(recorded(section)).unwrap()
}

fn text(tokens: &[i64]) -> String {
    tokens.iter().map(|&token| char::from(LETTERS.as_bytes()[token as usize])).collect()
}

/// Gives the workspace's tokenizer all of the [`LETTERS`].
fn with_all_letters(folder: TempDir) -> Result<TempDir> {
    let path = folder.path().join("model/tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(&path)?)?;
    tokenizer["model"]["vocab"] = LETTERS.chars().enumerate().map(|(id, letter)| (letter.to_string(), id)).collect();
    fs::write(path, tokenizer.to_string())?;
    Ok(folder)
}

/// The last line's completion. The command has neither data nor `--seq`.
fn completion_of(folder: &TempDir, prompt: &str, flags: &str) -> String {
    let output =
        bare_command(folder, &format!("--model model --json {flags}")).args(["--prompt", prompt]).output().unwrap();
    assert!(output.status.success(), "{flags}: {}", String::from_utf8_lossy(&output.stderr));
    let last: Value = serde_json::from_str(String::from_utf8(output.stdout).unwrap().lines().last().unwrap()).unwrap();
    last["completion"].as_str().unwrap().into()
}

fn completion(folder: &TempDir, flags: &str) -> String {
    completion_of(folder, PROMPT, &format!("--steps 0 --max-new-tokens 10 {flags}"))
}

/// The new tokens, and the logits of each.
fn decode(model: &dyn Model, count: usize) -> Result<(Vec<i64>, Tensor)> {
    let (_guard, mut cache) = (tch::no_grad_guard(), Cache::default());
    let (mut tokens, mut all_logits) = (Vec::new(), Vec::new());
    let mut input = tokens_of(PROMPT);
    for _ in 0..count {
        let logits = model.next_logits(&input, &mut cache);
        input = GREEDY.choose(&logits, &[])?;
        tokens.push(i64::try_from(&input)?);
        all_logits.push(whole(&logits));
    }
    Ok((tokens, Tensor::cat(&all_logits, 0)))
}

fn tokens_of(text: &str) -> Tensor {
    let tokens = Vec::from_iter(text.chars().map(|letter| LETTERS.find(letter).unwrap() as i64));
    Tensor::from_slice(&tokens).unsqueeze(0).to_device(device())
}

fn build(name: &str) -> Result<(Config, VarStore, Box<dyn Model>)> {
    let (config, vs) = (Config::parse(&config_json(name))?, VarStore::new(device()));
    let model = config.build(&vs.root());
    fill(&vs);
    Ok((config, vs, model))
}

/// Checks the tokens, and that the cache gives the logits of one pass over the whole text.
fn assert_decodes(name: &str, model: &dyn Model, expected: &[i64]) -> Result<()> {
    let (tokens, logits) = decode(model, expected.len())?;
    assert_eq!(tokens, expected, "{name}");
    let at_once = build(name)?.2.logits(&tokens_of(&(PROMPT.to_owned() + &text(expected)))).squeeze_dim(0);
    let at_once = at_once.narrow(0, PROMPT.len() as i64 - 1, expected.len() as i64);
    assert!(logits.allclose(&at_once, 1e-4, 1e-4, false), "{name}");
    Ok(())
}

#[test]
fn every_family_decodes_as_transformers_does_plain_and_tensor_parallel() -> Result<()> {
    for (name, expected) in transformers("models") {
        assert_decodes(&name, &*build(&name)?.2, &expected)?;
        simulate(2, |world| {
            let (config, mut vs, model) = build(&name)?;
            plans::tensor_parallel(&config, 2).apply(&mut vs, &world.mesh(&[("tp", 2)])?)?;
            assert_decodes(&name, &*model, &expected)
        })?;
    }
    Ok(())
}

#[test]
fn a_cache_keeps_its_tokens_when_it_grows() -> Result<()> {
    assert_decodes("qwen3", &*build("qwen3")?.2, &transformers("others")["long"])
}

#[test]
fn draws_come_from_the_likeliest_tokens_in_the_proportions_of_their_temperature() -> Result<()> {
    let logits = || Tensor::from_slice(&[0.1_f32, 0.4, 0.2, 0.3]).log().unsqueeze(0).to_device(device());
    for (sampling, weights) in [
        (Sampling { temperature: 0.5, ..GREEDY }, [0.01, 0.16, 0.04, 0.09]),
        (Sampling { temperature: 1.0, top_p: 0.75, ..GREEDY }, [0.0, 0.4, 0.2, 0.3]),
        // Of the three likeliest, two have 7/9.
        (Sampling { temperature: 1.0, top_k: Some(3), top_p: 0.75, ..GREEDY }, [0.0, 0.4, 0.0, 0.3]),
        // The temperature comes first: 0.04 is a quarter of 0.16.
        (Sampling { temperature: 0.5, min_p: 0.3, ..GREEDY }, [0.0, 0.16, 0.0, 0.09]),
        (Sampling { temperature: 1e-300, top_p: 1e-300, ..GREEDY }, [0.0, 1.0, 0.0, 0.0]),
    ] {
        let counts = simulate(1, |world| {
            world.manual_seed(0);
            let (logits, mut counts) = (world.mesh(&[("tp", 1)])?.shard(&logits(), "tp", 1)?, [0.0; 4]);
            for _ in 0..1000 {
                counts[i64::try_from(sampling.choose(&logits, &[])?)? as usize] += 1.0;
            }
            Ok(counts)
        })?;
        let total: f64 = weights.iter().sum();
        let fits =
            |(&count, weight): (&f64, f64)| (count - 1e3 * weight / total).abs() <= 5.0 * (1e3 * weight / total).sqrt();
        assert!(counts[0].iter().zip(weights).all(fits), "{counts:?} for {weights:?}");
    }
    assert!(GREEDY.choose(&(logits() * f64::NAN), &[]).is_err_and(|error| error.to_string().contains("not finite")));
    Ok(())
}

#[test]
fn text_appears_in_whole_characters_and_keeps_its_spaces() -> Result<()> {
    let vocab = json!({"▁a": 0, "<0xE6>": 1, "<0x9D>": 2, "<0xB1>": 3, "▁b": 4});
    let decoders = json!([
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]);
    let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
    let tokenizer = json!({"model": model, "decoder": {"type": "Sequence", "decoders": decoders}});
    let tokenizer: Tokenizer = tokenizer.to_string().parse().unwrap();
    for (before, first) in [(&[][..], "b"), (&[0], " b")] {
        let mut stream = TextStream::new(&tokenizer, before);
        let pieces = [4, 1, 2, 3, 1, 2, 3, 0, 1].map(|token| stream.push(token).unwrap());
        assert_eq!(pieces, [first, "", "", "東", "", "", "東", " a", ""]);
        assert_eq!(stream.rest()?, "\u{fffd}");
    }
    Ok(())
}

#[test]
fn a_prompt_is_answered_through_the_template_and_with_an_adapter() -> Result<()> {
    let others = transformers("others");
    assert_eq!(
        completion_of(&chat_workspace("llama3")?, "why?", "--steps 0 --max-new-tokens 10"),
        text(&others["chat"])
    );
    let folder = with_all_letters(with_adapter("mistral")?)?;
    assert_eq!(completion(&folder, "--adapter adapter --dp 2 --fsdp"), text(&others["adapter"]));
    Ok(())
}

fn set_settings(folder: &TempDir, settings: &Value) {
    fs::write(folder.path().join("model/generation_config.json"), settings.to_string()).unwrap();
}

#[test]
fn a_models_settings_give_the_text_of_transformers() -> Result<()> {
    let folder = with_all_letters(workspace("llama3")?)?;
    for (name, case) in recorded("settings").as_object().unwrap() {
        set_settings(&folder, &case["file"]);
        let mesh = if ["ngrams", "min_p"].contains(&&**name) { "--ranks 2" } else { "--plain" };
        let expected: Vec<i64> = serde_json::from_value(case["tokens"].clone())?;
        assert_eq!(completion_of(&folder, PROMPT, &format!("--steps 0 {mesh}")), text(&expected), "{name}");
    }
    Ok(())
}

#[test]
fn unimplemented_settings_are_refused_before_training_unless_a_temperature_is_given() -> Result<()> {
    let (folder, refused) = (with_all_letters(workspace("llama3")?)?, recorded("refused"));
    for (name, do_sample) in [("greedy", false), ("sampling", true)] {
        let mut settings = refused[name].clone();
        settings["do_sample"] = do_sample.into();
        set_settings(&folder, &settings);
        let mut parts = Vec::from_iter(refused[name].as_object().unwrap().keys().map(String::as_str));
        parts.extend(["generation_config.json", "--temperature"]);
        assert_refused(&folder, "--json --prompt a", &parts);
    }
    let mut command = bare_command(&folder, "--model model --steps 0 --plain --max-new-tokens 10 --temperature 0");
    let output = command.args(["--prompt", PROMPT]).output()?;
    assert_eq!(String::from_utf8(output.stdout)?, format!("{PROMPT}{}\n", text(&transformers("models")["llama3"])));
    assert!(String::from_utf8(output.stderr)?.contains("without num_beams"));
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn draws_come_from_fifty_tokens_unless_the_model_says_otherwise() -> Result<()> {
    let folder = with_all_letters(workspace_of(&edited("llama", &json!({"vocab_size": 60})))?)?;
    let [default, fifty, more] = [Value::Null, json!(50), json!(51)].map(|top_k| {
        set_settings(&folder, &json!({"do_sample": true, "temperature": 99, "top_k": top_k}));
        completion(&folder, "--plain")
    });
    assert!(default == fifty && default != more, "{default:?}, {fifty:?}, {more:?}");
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn every_mesh_gives_the_greedy_text_of_transformers() -> Result<()> {
    for (name, meshes) in [
        ("gpt2-untied", &["--plain", "--pp 2 --recompute", "--plan auto"][..]),
        ("mistral", &["--ranks 3", "--ranks 4 --dp 2 --cp 2 --fsdp"]),
        ("qwen2", &["--ranks 4 --pp 2 --dp 2 --fsdp"]),
        ("qwen3_moe-tied", &["--dp 2 --ep", "--ranks 4 --pp 2"]),
    ] {
        let folder = with_all_letters(workspace(name)?)?;
        for mesh in meshes {
            assert_eq!(completion(&folder, mesh), text(&transformers("models")[name]), "{name} {mesh}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn draws_follow_the_seed_and_not_the_mesh() -> Result<()> {
    let folder = with_all_letters(workspace("llama")?)?;
    let draw = |flags: &str| completion(&folder, &format!("--temperature 2 --top-p 0.9 {flags}"));
    let expected = draw("--ranks 1");
    for mesh in ["", "--ranks 4 --dp 2 --pp 2 --fsdp"] {
        assert_eq!(draw(mesh), expected, "{mesh}");
    }
    assert_ne!(draw("--seed 1"), expected);
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_trained_model_answers_alike_after_its_last_step_and_from_its_checkpoint() -> Result<()> {
    for (name, flags) in [
        ("llama", "--dp 2 --fsdp --precision bf16"),
        ("llama", "--dp 2 --fsdp --plan auto"),
        ("gpt2", "--lora 2 --pp 2 --precision bf16"),
    ] {
        let folder = with_all_letters(workspace(name)?)?;
        // The model learns this text by heart, so rounding cannot change its choices.
        fs::write(folder.path().join("text.txt"), "abcd".repeat(10))?;
        let flags = format!("--text text.txt --seq 12 --steps 40 --lr 0.03 --max-new-tokens 6 --save run {flags}");
        assert_eq!(completion_of(&folder, "abc", &flags), "dabcda");
        fs::remove_file(folder.path().join("text.txt"))?;
        assert_eq!(completion_of(&folder, "abc", "--resume run --steps 0 --max-new-tokens 6"), "dabcda");
    }
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn bad_prompts_and_settings_are_refused_and_gpt2_stops_at_its_positions() -> Result<()> {
    let folder = with_all_letters(workspace("gpt2")?)?;
    assert_eq!(completion_of(&folder, PROMPT, "--steps 0 --plain").len(), 17 - PROMPT.len());
    assert_refused(&folder, &format!("--prompt {}", "a".repeat(17)), &["--prompt has 17 tokens", "16"]);
    assert_refused(&folder, "--prompt=", &["no token in --prompt"]);
    assert_refused(&folder, "--prompt a --temperature nan", &["--temperature"]);
    assert_refused(&folder, "--prompt a --top-p 0", &["--top-p 0"]);
    for (key, value) in [
        ("eos_token_id", json!("</s>")),
        ("no_repeat_ngram_size", json!(-1)),
        ("min_p", json!(2)),
        ("max_length", json!(1)),
    ] {
        set_settings(&folder, &json!({key: value}));
        assert_refused(&folder, "--prompt a", &["generation_config.json", key]);
    }
    set_settings(&folder, &json!({"suppress_tokens": Vec::from_iter(0..LETTERS.len())}));
    assert_refused(&folder, "--prompt a --steps 0 --plain --json", &["ban every token"]);
    fs::remove_file(folder.path().join("model/generation_config.json"))?;
    fs::write(folder.path().join("model/config.json"), edited("gpt2", &json!({"num_beams": 4})))?;
    assert_refused(&folder, "--prompt a", &[" config.json of model sets num_beams"]);
    Ok(())
}
