//! How each family is sharded. Attention and the MLP are split as in Megatron-LM, and the embedding by its rows.

use anyhow::Result;
use tch::nn::VarStore;
use tch_dtensor::Placement::Shard;
use tch_dtensor::{Mesh, Plan};

use super::model::Config;

#[rustfmt::skip]
fn tensor_parallel(config: &Config) -> Plan {
    let (plan, tied) = match config {
        // GPT-2 stores its weights transposed, so `place` names the dims.
        Config::Gpt2(config) => {
            let heads = config.n_head;
            let plan = Plan::new("tp")
                .vocab("transformer.wte")
                .place("*.attn.c_attn.*", Shard(-1)).heads(heads).fused(3)
                .place("*.attn.c_proj.weight", Shard(0)).heads(heads)
                .place("*.mlp.c_fc.*", Shard(-1))
                .place("*.mlp.c_proj.weight", Shard(0));
            (plan, config.tie_word_embeddings)
        }
        // A rank gets whole groups: a key/value head with all the query heads that read it.
        Config::Llama(config) => {
            let groups = config.groups();
            let plan = Plan::new("tp")
                .vocab("model.embed_tokens")
                .colwise("*.self_attn.{q,k,v}_proj").heads(groups)
                .rowwise("*.self_attn.o_proj").heads(groups)
                .colwise("*.mlp.{gate,up}_proj")
                .rowwise("*.mlp.down_proj");
            (plan, config.tie_word_embeddings)
        }
    };
    if tied { plan } else { plan.colwise("lm_head") }
}

/// Shards the variables over a mesh with the axes "dp" and "tp".
pub fn apply(config: &Config, vs: &mut VarStore, mesh: &Mesh, fsdp: bool) -> Result<()> {
    tensor_parallel(config).apply(vs, mesh)?;
    if fsdp {
        Plan::new("dp").fully_shard("*").apply(vs, mesh)?;
    }
    Ok(())
}
