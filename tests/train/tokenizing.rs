//! A text that is tokenized as a stream has the tokens that one call gives, whatever the cache holds.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::tempdir;
use tokenizers::Tokenizer;

use crate::common::{cut_off, listing};
use crate::data::text::{self, Text};
use crate::data::tokens::Tokens;

const PROSE: &str = include_str!("../../LICENSE-APACHE");

/// A BPE that spells out runs, and the licence's words after this mark for a space.
fn bpe(space: &str) -> Value {
    let (mut vocab, mut merges) = (BTreeSet::from(["?".to_owned(), space.to_owned()]), Vec::new());
    let mut merge = |left: &str, right: &str| {
        vocab.extend([left, right].map(String::from));
        if vocab.insert([left, right].concat()) {
            merges.push([left, right].map(String::from));
        }
    };
    for unit in ["=", "1", space] {
        [1, 2, 4].map(|count| unit.repeat(count)).iter().for_each(|run| merge(run, run));
    }
    for word in PROSE.split_whitespace().map(|word| format!("{space}{word}")) {
        word.char_indices().skip(1).for_each(|(at, c)| merge(&word[..at], &c.to_string()));
    }
    let vocab: Value = vocab.into_iter().zip(0..).collect();
    json!({"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": "?"})
}

/// As GPT-2's, Llama 2's, Qwen's and T5's.
fn tokenizers() -> Vec<Tokenizer> {
    let bytes =
        |regex| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": regex});
    let marks = [
        json!({"type": "Prepend", "prepend": "▁"}),
        json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"}),
    ];
    let words = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let split = json!({"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false});
    let pieces = Vec::from_iter(
        bpe("▁")["vocab"].as_object().unwrap().keys().map(|it| json!([it, -1.0 - 0.1 * it.len() as f64])),
    );
    let special = json!([{"id": 9000, "content": "<|end|>", "special": true, "single_word": false, "lstrip": false, "rstrip": true, "normalized": false}]);
    [
        json!({"model": bpe("Ġ"), "pre_tokenizer": bytes(true), "added_tokens": special}),
        json!({"model": bpe("▁"), "normalizer": {"type": "Sequence", "normalizers": marks}}),
        json!({"model": bpe("Ġ"), "normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes(false)]}}),
        json!({"model": {"type": "Unigram", "unk_id": 0, "vocab": pieces}, "pre_tokenizer": {"type": "Metaspace", "replacement": "▁"}}),
    ]
    .map(|it| it.to_string().parse().unwrap())
    .into()
}

/// Prose, with runs that are longer than the chunks' overlap.
fn sample(seed: u64, bytes: usize) -> String {
    let (mut random, words, mut text) =
        (fastrand::Rng::with_seed(seed), Vec::from_iter(PROSE.split_inclusive(' ')), String::new());
    while text.len() < bytes {
        let unit = random.choice(["=", "1", " ", "\n", " \n", "é", "e\u{301}", "語", "<|end|> "]).unwrap();
        text += &unit.repeat(random.usize(..6000));
        (0..random.usize(..1500)).for_each(|_| text += words[random.usize(..words.len())]);
    }
    text
}

fn in_one_call(tokenizer: &Tokenizer, text: &str) -> Vec<i64> {
    tokenizer.encode_fast(text, false).unwrap().get_ids().iter().map(|&id| id.into()).collect()
}

fn streamed(cache: Option<&Path>, tokenizer: &Tokenizer, path: &Path, needed: usize) -> Result<Vec<i64>> {
    Tokens::with_cache(cache, tokenizer, &Text::open(Some(path))?, needed)?.first(usize::MAX)
}

#[test]
fn chunks_give_the_tokens_of_one_call() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("a text.txt");
    for (seed, tokenizer) in (0..).zip(tokenizers()) {
        let text = sample(seed, 700_000);
        fs::write(&path, format!("\u{feff}{}", text.replace('\n', "\r\n")))?;
        assert!(streamed(None, &tokenizer, &path, usize::MAX)? == in_one_call(&tokenizer, &text), "tokenizer {seed}");
    }
    Ok(())
}

#[test]
fn the_cache_is_written_once_grows_and_survives_damage() -> Result<()> {
    let (folder, tokenizers) = (tempdir()?, tokenizers());
    let (path, cache, text) = (folder.path().join("text.txt"), folder.path().join("cache"), PROSE.repeat(60));
    fs::write(&path, &text)?;
    let (expected, read) =
        (in_one_call(&tokenizers[0], &text), |needed| streamed(Some(&cache), &tokenizers[0], &path, needed));
    assert!(read(70_000)? == expected[..70_000]);
    let file = cache.join(listing(&cache).into_iter().find(|name| name.ends_with(".tokens")).unwrap());
    assert!(fs::metadata(&file)?.len() < 4 * expected.len() as u64);
    std::thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(|| assert!(read(usize::MAX).unwrap() == expected))));
    });

    // A token that is changed in the file shows that the text is not encoded again.
    let mut stored = fs::read(&file)?;
    stored[8] ^= 1;
    fs::write(&file, stored)?;
    assert_eq!(read(usize::MAX)?[0], expected[0] ^ 1);
    cut_off(&file, 5);
    assert!(read(usize::MAX)? == expected);

    assert!(streamed(Some(&cache), &tokenizers[2], &path, usize::MAX)? == in_one_call(&tokenizers[2], &text));
    let edited = text.replacen("License", "Licence", 1);
    fs::write(&path, &edited)?;
    assert!(read(usize::MAX)? == in_one_call(&tokenizers[0], &edited));
    // A cache that cannot be made costs only time.
    assert!(streamed(Some(&path), &tokenizers[0], &path, usize::MAX)? == in_one_call(&tokenizers[0], &edited));
    Ok(())
}

#[test]
fn windows_lie_end_to_end_and_wrap() -> Result<()> {
    let (folder, tokenizer) = (tempdir()?, tokenizers().remove(0));
    let (path, text) = (folder.path().join("text.txt"), "the Work and any Derivative Works thereof");
    fs::write(&path, text)?;
    let (all, tokens) =
        (in_one_call(&tokenizer, text), Tokens::with_cache(None, &tokenizer, &Text::open(Some(&path))?, 1000)?);
    for (shift, found) in tokens.windows(3, 5, 4)?.into_iter().enumerate() {
        let expected = Vec::from_iter(all.iter().copied().cycle().skip(12 + shift).take(20));
        assert_eq!((found.size(), Vec::try_from(found.view(-1))?), (vec![5, 4], expected));
    }
    Ok(())
}

#[test]
fn a_character_or_a_line_ending_may_lie_across_two_blocks() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("text.txt");
    for padding in 65_528..65_537 {
        fs::write(&path, "a".repeat(padding) + "\r\n語\r\r\n\r")?;
        assert!(text::read(&path)? == "a".repeat(padding) + "\n語\n\n\n", "{padding}");
    }
    Ok(())
}
