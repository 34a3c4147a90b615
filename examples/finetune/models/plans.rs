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
            // A rank gets whole groups: a key/value head with all the query heads that read it. Where that leaves the busiest
            // rank more query heads than it need have, only those are split, and each rank computes all keys and values.
            let (queries, groups) = (config.num_attention_heads, config.num_key_value_heads);
            let most = |count: i64| (count + ranks - 1) / ranks;
            let (split, heads) = match most(queries) < most(groups) * (queries / groups) {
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
    Plan::new("tp").recompute(&format!("{}.*", layer_names(config).1))
}

/// Gives each group along "dp" its own experts.
pub fn expert_parallel() -> Plan {
    Plan::new("dp").place(EXPERTS, Shard(0))
}

/// The layers before the blocks, the blocks' common path, and the layers after them.
fn layer_names(config: &Config) -> (&'static str, &'static str, &'static str) {
    match config {
        Config::Gpt2(_) => ("transformer.wte,transformer.wpe", "transformer.h", "transformer.ln_f,lm_head"),
        Config::Llama(_) => ("model.embed_tokens", "model.layers", "model.norm,lm_head"),
    }
}

/// Stages along "pp" that have about the same work on windows of `seq` tokens. There may be one more than blocks.
pub fn stages(config: &Config, stages: usize, seq: i64) -> Plan {
    let (before, blocks, after) = layer_names(config);
    let mut globs = Vec::from_iter((0..config.layers()).map(|layer| format!("{blocks}.{layer}")));
    globs.push(format!("{{{after}}}"));
    globs[0] = format!("{{{before},{}}}", globs[0]);
    let costs = costs(config, seq).into_iter().map(|cost| cost as f64);
    Plan::new("pp").balanced_stages(&Vec::from_iter(globs.into_iter().zip(costs)), stages)
}

/// The multiplications per token of each block, and then of the head.
fn costs(config: &Config, seq: i64) -> Vec<i64> {
    let (width, blocks) = match config {
        Config::Gpt2(c) => {
            let block = c.n_embd * (4 * c.n_embd + seq + 2 * c.n_inner.unwrap_or(4 * c.n_embd));
            (c.n_embd, vec![block; c.n_layer as usize])
        }
        Config::Llama(c) => {
            let (queries, keys) = (c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim);
            let inner = |layer| {
                c.experts(layer).map_or(c.intermediate_size, |it| it.num_experts_per_tok * it.moe_intermediate_size)
            };
            let block = |layer| c.hidden_size * (2 * queries + 2 * keys + 3 * inner(layer)) + queries * seq;
            (c.hidden_size, (0..c.num_hidden_layers).map(block).collect())
        }
    };
    [blocks, vec![width * config.vocabulary()]].concat()
}
