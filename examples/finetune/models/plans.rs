//! How each family is sharded. Attention and the MLP are split as in Megatron-LM, the embedding by its rows, and
//! experts among the ranks.
//!
//! An adapter's B is split with its layer's outputs, and its A with the layer's inputs. The other matrix is replicated, so
//! the adapter's result is placed as the layer's is, and adding the two moves nothing.

use tch_dtensor::Placement::Shard;
use tch_dtensor::Plan;

use super::model::Config;

const EXPERTS: &str = "*.mlp.experts.*";

#[rustfmt::skip]
pub fn tensor_parallel(config: &Config, ranks: i64) -> Plan {
    let plan = match config {
        // GPT-2 stores its weights transposed, so `place` names the dims.
        Config::Gpt2(config) => {
            let heads = config.n_head;
            Plan::new("tp")
                .vocab("transformer.wte")
                .place("*.attn.c_attn.{weight,bias,lora_B.weight}", Shard(-1)).heads(heads).fused(3)
                .place("*.attn.c_proj.{weight,lora_A.weight}", Shard(0)).heads(heads)
                .place("*.mlp.c_fc.{weight,bias,lora_B.weight}", Shard(-1))
                .place("*.mlp.c_proj.{weight,lora_A.weight}", Shard(0))
        }
        Config::Llama(config) => {
            // A rank gets whole groups: a key/value head with all the query heads that read it. If splitting only the query heads
            // spares the busiest rank a quarter of them, that is worth computing all keys and values on each rank.
            let (queries, groups) = (config.num_attention_heads, config.num_key_value_heads);
            let most = |count: i64| (count + ranks - 1) / ranks;
            let (split, heads) = match 4 * most(queries) <= 3 * most(groups) * (queries / groups) {
                true => ("*.self_attn.q_{proj,proj.lora_B}", queries),
                false => ("*.self_attn.{q,k,v}_{proj,proj.lora_B}", groups),
            };
            let mut plan = Plan::new("tp")
                .vocab("model.embed_tokens")
                .colwise(split).heads(heads)
                .rowwise("*.self_attn.o_{proj,proj.lora_A}").heads(heads);
            if (0..config.num_hidden_layers).any(|layer| config.experts(layer).is_none()) {
                plan = plan.colwise("*.mlp.{gate,up}_{proj,proj.lora_B}").rowwise("*.mlp.down_{proj,proj.lora_A}");
            }
            plan
        }
    };
    let plan = if config.has_experts() { plan.place(EXPERTS, Shard(0)) } else { plan };
    if config.is_tied() { plan } else { plan.colwise("lm_head") }
}

pub fn recomputed(config: &Config) -> Plan {
    Plan::new("tp").recompute(match config {
        Config::Gpt2(_) => "transformer.h.*",
        Config::Llama(_) => "model.layers.*",
    })
}

/// Gives each group along "dp" its own experts.
pub fn expert_parallel() -> Plan {
    Plan::new("dp").place(EXPERTS, Shard(0))
}
