//! The waiting requests, in an order that is fair between tenants by the seconds that they use.
//!
//! A tenant's debt is how far it has run ahead of its share, in seconds for each unit of its weight. The
//! least debt goes first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap};
use std::time::{Duration, Instant};

use ordered_float::OrderedFloat;

use super::estimate::{Effort, Work};
use super::{ModelId, TicketId};
use crate::caller::Tenant;

/// The part of its weight that a background tenant competes with.
const BACKGROUND_SHARE: f64 = 0.1;

type TenantId = u128;

impl Tenant {
    fn share(self) -> f64 {
        if self.is_background { self.weight * BACKGROUND_SHARE } else { self.weight }
    }
}

pub(super) struct Request {
    pub ticket: TicketId,
    pub model: ModelId,
    pub tenant: Tenant,
    pub bytes: usize,
    pub work: Work,
    /// On the replica that had most of its prompt when it came.
    pub effort: Effort,
    /// When it began to wait.
    pub since: Instant,
    /// `None` while it is checked.
    pub deadline: Option<Instant>,
    /// When it first let an idle replica pass.
    pub held_since: Option<Instant>,
}

impl Request {
    pub(super) fn new(
        ticket: TicketId,
        model: ModelId,
        tenant: Tenant,
        bytes: usize,
        since: Instant,
    ) -> Self {
        let (work, effort) = Default::default();
        Self { ticket, model, tenant, bytes, work, effort, since, deadline: None, held_since: None }
    }
}

/// Of one model's waiting requests.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub requests: usize,
    pub checked: usize,
    bytes: usize,
}

struct Account {
    tenant: Tenant,
    debt: f64,
    running: usize,
    last_start: Option<Instant>,
    waiting: BTreeMap<TicketId, Request>,
}

impl Account {
    fn is_active(&self) -> bool {
        self.running > 0 || !self.waiting.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Queue {
    accounts: BTreeMap<TenantId, Account>,
    owners: HashMap<TicketId, TenantId>,
    deadlines: BTreeSet<(Instant, TicketId)>,
    totals: BTreeMap<ModelId, Totals>,
}

impl Queue {
    /// Leaves out those that are being checked.
    pub(super) fn len(&self) -> usize {
        self.deadlines.len()
    }

    pub(super) fn first_deadline(&self) -> Option<(Instant, TicketId)> {
        self.deadlines.first().copied()
    }

    pub(super) fn requests(&self) -> impl Iterator<Item = &Request> {
        self.accounts.values().flat_map(|account| account.waiting.values())
    }

    pub(super) fn totals(&self, model: ModelId) -> Totals {
        self.totals.get(&model).copied().unwrap_or_default()
    }

    /// Those that have a request which could start.
    pub(super) fn models(&self) -> impl Iterator<Item = ModelId> {
        self.totals.iter().filter(|(_, totals)| totals.checked > 0).map(|(&model, _)| model)
    }

    pub(super) fn waiting_of(&self, tenant: Tenant) -> usize {
        self.accounts.get(&tenant.id).map_or(0, |account| account.waiting.len())
    }

    pub(super) fn insert(&mut self, request: Request) {
        let Request { ticket, model, tenant, bytes, deadline, .. } = request;
        let new = || Account { tenant, debt: 0.0, running: 0, last_start: None, waiting: BTreeMap::new() };
        let account = self.accounts.entry(tenant.id).or_insert_with(new);
        account.waiting.insert(ticket, request);
        account.tenant = tenant;
        let totals = self.totals.entry(model).or_default();
        totals.requests += 1;
        totals.checked += usize::from(deadline.is_some());
        totals.bytes += bytes;
        self.owners.insert(ticket, tenant.id);
        self.deadlines.extend(deadline.map(|deadline| (deadline, ticket)));
    }

    pub(super) fn remove(&mut self, ticket: TicketId) -> Option<Request> {
        let request = self.accounts.get_mut(&self.owners.remove(&ticket)?)?.waiting.remove(&ticket)?;
        let totals = self.totals.get_mut(&request.model)?;
        totals.requests -= 1;
        totals.checked -= usize::from(request.deadline.is_some());
        totals.bytes -= request.bytes;
        request.deadline.inspect(|&deadline| _ = self.deadlines.remove(&(deadline, ticket)));
        Some(request)
    }

    pub(super) fn hold(&mut self, ticket: TicketId, now: Instant) {
        let account = self.owners.get(&ticket).and_then(|owner| self.accounts.get_mut(owner));
        if let Some(request) = account.and_then(|account| account.waiting.get_mut(&ticket)) {
            request.held_since.get_or_insert(now);
        }
    }

    /// Takes a request out to run it.
    pub(super) fn start(&mut self, ticket: TicketId, now: Instant) -> Option<Request> {
        let request = self.remove(ticket)?;
        let account = self.accounts.get_mut(&request.tenant.id)?;
        (account.running, account.last_start) = (account.running + 1, Some(now));
        // Nobody with less debt wanted the replica, so that much was never owed to anyone.
        let own = account.debt;
        let wants_other_model = |other: &&Account| {
            other.waiting.values().next().is_some_and(|first| first.model != request.model)
        };
        let least =
            self.accounts.values().filter(wants_other_model).map(|other| other.debt).fold(own, f64::min);
        let others =
            self.accounts.values().filter(|other| other.is_active() && other.tenant.id != request.tenant.id);
        let most = others.map(|other| other.debt.max(least)).reduce(f64::max);
        // A newcomer starts at zero, which must stay near the rest, but behind one that was just passed over.
        let zero = most.map_or(least, |most| least.max(most.min(0.0) / 2.0));
        self.settle(|debt| debt.max(least) - zero);
        Some(request)
    }

    /// Charges a waiting request's tenant as if it ran, until it is [stopped](Self::stop).
    pub(super) fn start_load(&mut self, ticket: TicketId) -> Option<Tenant> {
        let account = self.accounts.get_mut(self.owners.get(&ticket)?)?;
        account.running += 1;
        Some(account.tenant)
    }

    pub(super) fn stop(&mut self, tenant: Tenant) {
        self.accounts.entry(tenant.id).and_modify(|account| account.running -= 1);
    }

    /// Charges for what ran, and credits everyone with an equal share of it.
    pub(super) fn pass(&mut self, time: Duration) {
        let (mut running, mut shares) = (0.0, 0.0);
        for account in self.accounts.values_mut().filter(|account| account.is_active()) {
            let seconds = account.running as f64 * time.as_secs_f64();
            account.debt += seconds / account.tenant.share();
            (running, shares) = (running + seconds, shares + account.tenant.share());
        }
        let credit = if shares > 0.0 { running / shares } else { 0.0 };
        self.settle(|debt| debt - credit);
    }

    pub(super) fn forgive_all(&mut self) {
        self.settle(|_| 0.0);
    }

    /// Only those who wait or run can be owed time.
    fn settle(&mut self, change: impl Fn(f64) -> f64) {
        self.accounts.retain(|_, account| {
            account.debt = change(account.debt);
            account.is_active() || account.debt > 0.0
        });
    }

    /// The order in which they would start, if each took its `seconds`. Those that `yields` come after the rest.
    pub(super) fn in_order(
        &self,
        seconds: impl Fn(&Request) -> f64,
        yields: impl Fn(&Request) -> bool,
    ) -> impl Iterator<Item = &Request> {
        let mut lines: Vec<_> =
            self.accounts.values().map(|account| (account, account.waiting.values().peekable())).collect();
        let place = move |line: usize, account: &Account, request: &Request, debt: f64| {
            let by_debt = (yields(request), OrderedFloat(debt), account.tenant.is_background);
            Reverse((by_debt, account.last_start, request.ticket, line))
        };
        let firsts = lines.iter_mut().enumerate();
        let mut heads: BinaryHeap<_> = firsts
            .filter_map(|(line, (account, rest))| Some(place(line, account, rest.peek()?, account.debt)))
            .collect();
        std::iter::from_fn(move || {
            let Reverse(((_, debt, _), _, _, line)) = heads.pop()?;
            let (account, rest) = &mut lines[line];
            let request = rest.next()?;
            let debt = debt.0 + seconds(request) / account.tenant.share();
            heads.extend(rest.peek().map(|next| place(line, account, next, debt)));
            Some(request)
        })
    }

    /// Who must leave so that a new request fits among its model's: the newest of those who hold more than its tenant
    /// would. `None` if it is the one to stay out. An empty queue takes a request of any size.
    pub(super) fn make_room(&self, new: &Request, places: usize, most_bytes: usize) -> Option<Vec<TicketId>> {
        let totals = self.totals(new.model);
        let (mut count, mut bytes, mut leaving) = (totals.requests, totals.bytes + new.bytes, Vec::new());
        let is_full = |count, bytes| count >= places || (count > 0 && bytes > most_bytes);
        if !is_full(count, bytes) {
            return Some(leaving);
        }
        let (mut own_count, mut own_bytes, mut others) = (1, new.bytes, Vec::new());
        for account in self.accounts.values() {
            let waiting =
                Vec::from_iter(account.waiting.values().filter(|request| request.model == new.model));
            let bytes: usize = waiting.iter().map(|request| request.bytes).sum();
            if account.tenant.id == new.tenant.id {
                (own_count, own_bytes) = (own_count + account.running + waiting.len(), own_bytes + bytes);
            } else {
                others.push((account, waiting.into_iter(), bytes));
            }
        }
        while is_full(count, bytes) {
            // A tenant's first request is not held against it, so that the least weight still gets a place.
            let load = |tenant: Tenant, held: usize, bytes: usize| {
                (if count >= places { held - 1 } else { bytes }) as f64 / tenant.share()
            };
            let loads =
                others.iter_mut().filter(|(_, rest, _)| rest.len() > 0).map(|(account, rest, bytes)| {
                    (load(account.tenant, account.running + rest.len(), *bytes), rest, bytes)
                });
            let (_, rest, its_bytes) = loads
                .filter(|(theirs, ..)| *theirs > load(new.tenant, own_count, own_bytes))
                .max_by(|a, b| a.0.total_cmp(&b.0))?;
            let newest = rest.next_back()?;
            *its_bytes -= newest.bytes;
            (count, bytes) = (count - 1, bytes - newest.bytes);
            leaving.push(newest.ticket);
        }
        Some(leaving)
    }
}
