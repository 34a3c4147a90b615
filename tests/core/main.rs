//! The dispatcher, layouts, plans and scopes, against plain tch.

mod attention;
mod divergent;
mod experts;
mod families;
mod faults;
mod forms;
mod gathers;
mod harmless;
mod inference;
mod layouts;
mod numerics;
mod parting;
mod pipelines;
mod plans;
mod precision;
mod programs;
mod recomputation;
mod repeats;
mod scopes;
mod semantics;
mod stages;
mod support;
mod training;
mod units;
mod variables;
mod writers;
