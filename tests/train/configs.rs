//! What the example makes of each key of a `config.json`.

use anyhow::Result;
use serde_json::{Value, json};

use crate::common::config_json;
use crate::model::Config;
use crate::models::{edited, transformers};

const FAMILIES: [&str; 6] = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe"];

#[track_caller]
fn assert_refused(name: &str, changes: &Value, parts: &[&str]) {
    let message = match Config::parse(&edited(name, changes)) {
        Ok(_) => panic!("{name} accepts {changes}"),
        Err(error) => format!("{error:#}"),
    };
    assert!(!message.contains('\n') && parts.iter().all(|part| message.contains(part)), "{name} {changes}: {message}");
}

#[test]
fn pythons_infinity_and_nan_are_ignored_or_refused_as_any_value_of_their_key() -> Result<()> {
    let parse = |keys: &str| Config::parse(&format!(r#"{{"model_type": "llama", {keys}}}"#));
    let config = parse(r#""max_length": Infinity, "\"NaN\\": [NaN, -Infinity], "Infinity": 1"#)?;
    assert_eq!(config.ignored_keys(), [r#"\"NaN\\"#, "Infinity"]);
    for (keys, expected) in [
        (r#""rope_theta": Infinity"#, "rope_theta must be finite, but is Infinity"),
        (r#""rms_norm_eps": {"__float__": "NaN"}"#, "rms_norm_eps must be finite, but is NaN"),
        (r#""clip_qkv": -Infinity"#, "clip_qkv = -Infinity is not implemented"),
    ] {
        let message = format!("{:#}", parse(keys).unwrap_err());
        assert!(message.contains(expected), "{message}");
    }
    Ok(())
}

#[test]
fn every_key_that_transformers_saves_is_known_and_has_its_default() -> Result<()> {
    for (family, saved) in transformers()["defaults"].as_object().unwrap() {
        let config = Config::parse(&saved.to_string())?;
        assert_eq!(config, Config::parse(&json!({"model_type": family}).to_string())?);
        assert!(config.ignored_keys().is_empty(), "{config:?}");
    }
    Ok(())
}

#[test]
fn a_qwens_window_has_the_size_and_the_first_layer_of_transformers() -> Result<()> {
    // transformers saves no size while the window is off.
    let Config::Llama(config) = Config::parse(r#"{"model_type": "qwen2", "use_sliding_window": true}"#)? else {
        panic!()
    };
    assert_eq!([27, 28].map(|layer| config.window(layer)), [None, Some(4096)]);
    Ok(())
}

#[test]
fn an_option_that_is_not_implemented_is_refused_by_name_in_every_family() {
    for (key, value) in [
        ("add_cross_attention", json!(true)),
        ("attention_chunk_size", json!(4)),
        ("attn_logit_softcapping", json!(50.0)),
        ("auto_map", json!({"AutoModelForCausalLM": "modeling.Own"})),
        ("dual_chunk_attention_config", json!({"chunk_size": 4})),
        ("embedding_multiplier", json!(12)),
        ("is_causal", json!(false)),
        ("is_encoder_decoder", json!(true)),
        ("output_router_logits", json!(true)),
        ("partial_rotary_factor", json!(0.5)),
        ("per_layer_config", json!({"0": {"intermediate_size": 4}})),
        ("pruned_heads", json!({"0": [1]})),
        ("quantization_config", json!({"quant_method": "fp8"})),
        ("rope_interleaved", json!(true)),
        ("rope_parameters", json!({"rope_type": "dynamic", "factor": 2.0})),
        ("rope_parameters", json!({"partial_rotary_factor": 0.5})),
        ("rope_parameters", json!({"full_attention": {"rope_theta": 10.0}})),
        ("rope_scaling", json!({"type": "yarn", "factor": 4.0})),
        ("transformers_weights", json!("other.safetensors")),
    ] {
        FAMILIES.iter().for_each(|name| assert_refused(name, &json!({key: value}), &[key]));
    }
}

#[test]
fn an_option_of_another_family_is_refused_by_name() {
    let sliding = json!(["sliding_attention", "full_attention"]);
    for (name, key, value) in [
        ("gpt2", "num_key_value_heads", json!(1)),
        ("llama", "sliding_window", json!(4)),
        ("llama", "layer_types", sliding.clone()),
        ("llama", "use_qk_norm", json!(true)),
        ("mistral", "attention_bias", json!(true)),
        ("qwen2", "attention_bias", json!(false)),
        ("qwen3", "mlp_bias", json!(true)),
        ("qwen3", "num_experts", json!(4)),
        ("qwen3_moe-sliding", "layer_types", sliding),
    ] {
        assert_refused(name, &json!({key: value}), &[key, "not implemented"]);
    }
}

#[test]
fn a_wrong_type_is_refused_by_name() {
    for name in FAMILIES {
        let config: Value = serde_json::from_str(&config_json(name)).unwrap();
        for key in config.as_object().unwrap().keys().filter(|key| *key != "use_mrope") {
            for wrong in [json!("2"), json!([[]])] {
                assert_refused(name, &json!({key: wrong}), &[key]);
            }
        }
    }
    assert_refused("llama", &json!({"hidden_size": null}), &["hidden_size", "null"]);
    assert_refused("llama", &json!({"rope_scaling": {"type": "linear", "factor": "2"}}), &["rope_scaling.factor"]);
}

#[test]
fn an_impossible_value_is_refused_by_name() {
    for (name, key, value) in [
        ("gpt2", "n_head", json!(5)),
        ("gpt2", "vocab_size", json!(0)),
        ("llama", "head_dim", json!(3)),
        ("llama", "num_key_value_heads", json!(4)),
        ("llama", "pad_token_id", json!(37)),
        ("llama", "pad_token_id", json!(-38)),
        ("llama", "rope_scaling", json!({"type": "linear"})),
        ("llama", "rope_theta", json!(0)),
        ("mistral", "sliding_window", json!(0)),
        ("qwen2", "layer_types", json!(["full_attention"])),
        ("qwen2", "layer_types", json!(["full_attention", "chunked_attention"])),
        ("qwen3", "use_sliding_window", json!(false)),
        ("qwen3_moe", "num_experts_per_tok", json!(6)),
    ] {
        assert_refused(name, &json!({key: value}), &[key]);
    }
}

#[test]
fn keys_that_change_nothing_are_accepted_in_silence() -> Result<()> {
    let harmless = json!({
        "attention_probs_dropout_prob": 0.1, "use_flash_attn": true,
        "_name_or_path": "a/b", "_attn_implementation_autoset": true, "architectures": ["A"], "attention_dropout": 0.1,
        "add_cross_attention": false, "eos_token_id": [1, 2], "is_llama_config": true, "max_length": 20, "n_ctx": 8,
        "mlp_bias": false, "no_repeat_ngram_size": 3, "partial_rotary_factor": 1.0, "pretraining_tp": 2, "pruned_heads": {},
        "quantization_config": null, "rope_interleaved": false, "tie_encoder_decoder": false, "torch_dtype": "bfloat16",
        "transformers_version": "4.40.1", "unsloth_fixed": true,
    });
    for name in FAMILIES {
        assert_eq!(Config::parse(&edited(name, &harmless))?, Config::parse(&config_json(name))?);
    }
    let as_on_the_hub = json!({"max_window_layers": 48, "sliding_window": null, "use_sliding_window": false});
    assert_eq!(Config::parse(&edited("qwen3_moe", &as_on_the_hub))?, Config::parse(&config_json("qwen3_moe"))?);
    Ok(())
}

#[test]
fn other_keys_that_transformers_ignores_are_listed() -> Result<()> {
    for (name, changes, expected) in [
        ("gpt2", json!({"hidden_act": "gelu"}), "hidden_act"),
        ("gpt2", json!({"trained_by": "me"}), "trained_by"),
        ("llama", json!({"rope_parameters": {"factor": 2.0}}), "rope_parameters.factor"),
        ("llama3", json!({"rope_scaling": {"type": "default"}}), "rope_parameters"),
        ("qwen3_moe-sliding", json!({}), "max_window_layers"),
    ] {
        assert_eq!(Config::parse(&edited(name, &changes))?.ignored_keys(), [expected]);
    }
    Ok(())
}
