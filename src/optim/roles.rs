//! The names under which a checkpoint stores an optimizer's buffers.
//!
//! A role is `Lion.exp_avg`, so that no optimizer loads another's buffer of the same name. AdamW's have no prefix.

use crate::{Error, Result};

pub(super) const ADAMW: &str = "AdamW";
/// Only AMSGrad has the last one.
pub(super) const MOMENTS: [&str; 3] = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"];

/// The role of each of these buffers.
pub(crate) fn roles(optimizer: &str, buffers: &[&str]) -> Result<Vec<String>> {
    let mut roles = Vec::new();
    for buffer in buffers {
        check_name(optimizer, buffer)?;
        let is_moment = optimizer == ADAMW && MOMENTS.contains(buffer);
        let role = if is_moment { buffer.to_string() } else { format!("{optimizer}.{buffer}") };
        if roles.contains(&role) {
            return Err(Error::invalid(optimizer, format!("two buffers have the name {buffer:?}")));
        }
        roles.push(role);
    }
    Ok(roles)
}

/// The name of the optimizer whose buffers have this role, if it is a buffer's.
pub(crate) fn optimizer_of(role: &str) -> Option<&str> {
    if MOMENTS.contains(&role) { Some(ADAMW) } else { Some(role.split_once('.')?.0) }
}

pub(super) fn check_name(optimizer: &str, name: &str) -> Result<()> {
    if name.is_empty() || name.contains(['.', '/']) {
        return Err(Error::invalid(
            optimizer,
            format!("the name {name:?} must not be empty, or have a dot or a slash"),
        ));
    }
    Ok(())
}
