//! Stored reports and results.

mod report;
mod veto;
