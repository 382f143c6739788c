//! Whether a text can still become JSON that matches a schema. An object's members may come in any order, each once.
//!
//! JSON nests in only one way, so all the shapes that a text may still have share one stack of open containers.

use std::collections::BTreeSet;
use std::ops::Bound::{Included, Unbounded};
use std::rc::Rc;
use std::sync::Arc;

use super::scalar::{Scalar, ScalarMatcher, ScalarPrefix, TextId};
use super::sets::{leads_to_new_value, spelling};
use super::shape::{IMPOSSIBLE, Member, ObjectShape, ScalarId, Shape, ShapeId, Shapes, ValueId};

/// The start of a JSON text that can still match. Equal texts are equal however they were made.
#[derive(Clone, Default)]
pub(crate) struct Prefix {
    text: TextId,
    within: Option<Rc<Container>>,
    place: Place,
}

impl Prefix {
    pub(crate) fn is_empty(&self) -> bool {
        self.text.length == 0
    }
}

impl PartialEq for Prefix {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Prefix {}

impl std::hash::Hash for Prefix {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.text.hash(hasher);
    }
}

#[derive(Clone, Default)]
enum Place {
    #[default]
    BeforeValue,
    InScalar(Rc<[(ShapeId, ScalarPrefix)]>),
    BeforeName,
    /// Its text from the opening quote on, and the matchers of unnamed members that it still fits.
    InName(Rc<(Vec<u8>, NameMatchers)>),
    BeforeColon,
    AfterValue,
}

#[derive(Clone)]
struct Container {
    outer: Option<Rc<Container>>,
    is_object: bool,
    candidates: Vec<Candidate>,
    /// Of its values that are whole.
    count: usize,
    /// An object's names so far, or the items of an array that may be a set.
    names: Rc<BTreeSet<Vec<u8>>>,
}

/// A shape that a container may still have.
#[derive(Clone, Copy)]
struct Candidate {
    shape: ShapeId,
    /// What it asks of the container's next value.
    wanted: ValueId,
    /// Its required members that have not come.
    missing: usize,
}

type NameMatchers = Vec<(ScalarId, ScalarPrefix)>;
type Position = (Option<Rc<Container>>, Place);

pub(crate) struct JsonMatcher {
    shapes: Arc<Shapes>,
    scalars: Vec<ScalarMatcher>,
}

impl JsonMatcher {
    pub(super) fn new(shapes: Arc<Shapes>, scalars: &[Scalar]) -> Self {
        Self { shapes, scalars: scalars.iter().map(ScalarMatcher::with_own_lexer).collect() }
    }

    pub(crate) fn extend(&mut self, prefix: &Prefix, bytes: &[u8]) -> Option<Prefix> {
        let mut walk = Walk { shapes: &self.shapes, scalars: &mut self.scalars };
        bytes.iter().try_fold(prefix.clone(), |Prefix { text, within, place }, &byte| {
            let (within, place) = walk.step(within, place, byte)?;
            Some(Prefix { text: text.and(byte), within, place })
        })
    }

    pub(crate) fn is_whole(&mut self, prefix: &Prefix) -> bool {
        let mut walk = Walk { shapes: &self.shapes, scalars: &mut self.scalars };
        prefix.within.is_none()
            && match &prefix.place {
                Place::InScalar(scalars) => !walk.whole_ones(scalars).is_empty(),
                place => matches!(place, Place::AfterValue),
            }
    }
}

struct Walk<'a> {
    shapes: &'a Shapes,
    scalars: &'a mut [ScalarMatcher],
}

impl Walk<'_> {
    fn step(&mut self, within: Option<Rc<Container>>, place: Place, byte: u8) -> Option<Position> {
        match (&place, byte, within.as_deref()) {
            (Place::InScalar(scalars), ..) => {
                let so_far = scalars.iter().map(|(shape, prefix)| (*shape, prefix));
                if let Some(longer) = self.in_scalar(within.as_deref(), so_far, byte) {
                    return Some((within, longer));
                }
                let whole = self.whole_ones(scalars);
                let within = self.with_item(within, &scalars[0].1)?;
                self.step(self.after_value(within, &whole)?, Place::AfterValue, byte)
            }
            (Place::InName(name), _, Some(object)) => match self.in_name(object, &name.0, &name.1, byte)? {
                Name::Open(place) => Some((within, place)),
                Name::Whole(object) => Some((Some(object.into()), Place::BeforeColon)),
            },
            (_, b' ' | b'\t' | b'\n' | b'\r', _) => Some((within, place)),
            (Place::BeforeValue, b']', Some(array)) | (Place::BeforeName, b'}', Some(array))
                if array.count == 0 =>
            {
                self.close(array, byte)
            }
            (Place::BeforeValue, ..) => self.begin_value(within, byte),
            (Place::BeforeName, b'"', Some(object)) => {
                let place = self.begin_name(object)?;
                Some((within, place))
            }
            (Place::BeforeColon, b':', _) => Some((within, Place::BeforeValue)),
            (Place::AfterValue, b',', Some(object)) if object.is_object => {
                self.begin_name(object)?;
                Some((within, Place::BeforeName))
            }
            (Place::AfterValue, b',', Some(array)) => {
                let has_room = array.candidates.iter().any(|one| {
                    let shapes = &self.shapes.values[one.wanted];
                    shapes.iter().any(|&shape| self.can_join(array, one, shape, &ScalarPrefix::default()))
                });
                has_room.then_some((within, Place::BeforeValue))
            }
            (Place::AfterValue, b']' | b'}', Some(container)) => self.close(container, byte),
            _ => None,
        }
    }

    fn begin_value(&mut self, within: Option<Rc<Container>>, byte: u8) -> Option<Position> {
        let wanted = within.as_ref().map_or(vec![self.shapes.root], |container| {
            container.candidates.iter().map(|candidate| candidate.wanted).collect()
        });
        let shapes =
            BTreeSet::from_iter(wanted.into_iter().flat_map(|value| &self.shapes.values[value]).copied());
        let candidate = |shape: ShapeId| match (&self.shapes.all[shape], byte) {
            (Shape::Array(array), b'[') => Some(Candidate { shape, wanted: array.item(0), missing: 0 }),
            (Shape::Object(object), b'{') => {
                Some(Candidate { shape, wanted: IMPOSSIBLE, missing: object.required })
            }
            _ => None,
        };
        let candidates = Vec::from_iter(shapes.iter().copied().filter_map(candidate));
        if candidates.is_empty() {
            let empty = &ScalarPrefix::default();
            let place =
                self.in_scalar(within.as_deref(), shapes.into_iter().map(|shape| (shape, empty)), byte)?;
            return Some((within, place));
        }
        let is_object = byte == b'{';
        let container = Container { outer: within, is_object, candidates, count: 0, names: Rc::default() };
        Some((Some(container.into()), if is_object { Place::BeforeName } else { Place::BeforeValue }))
    }

    fn in_scalar<'p>(
        &mut self,
        within: Option<&Container>,
        so_far: impl Iterator<Item = (ShapeId, &'p ScalarPrefix)>,
        byte: u8,
    ) -> Option<Place> {
        let set = within.filter(|container| !container.is_object && !container.names.is_empty());
        let longer = so_far.filter_map(|(shape, prefix)| {
            let longer = self.scalar(shape)?.extend(prefix, byte)?;
            let fits = set
                .is_none_or(|set| set.candidates.iter().any(|one| self.can_join(set, one, shape, &longer)));
            fits.then_some((shape, longer))
        });
        Some(Rc::from_iter(longer)).filter(|longer: &Rc<[_]>| !longer.is_empty()).map(Place::InScalar)
    }

    fn is_set(&self, candidate: &Candidate) -> bool {
        matches!(&self.shapes.all[candidate.shape], Shape::Array(array) if array.is_set)
    }

    /// Whether an item of this shape, begun like this, can be the array's next.
    fn can_join(
        &mut self,
        array: &Container,
        candidate: &Candidate,
        shape: ShapeId,
        prefix: &ScalarPrefix,
    ) -> bool {
        self.shapes.values[candidate.wanted].contains(&shape)
            && (!self.is_set(candidate)
                || self
                    .scalar(shape)
                    .is_some_and(|matcher| leads_to_new_value(matcher, prefix, &array.names)))
    }

    /// The container, once it has noted a whole scalar. `None` if it must be a set, and has that one already.
    fn with_item(
        &self,
        mut within: Option<Rc<Container>>,
        item: &ScalarPrefix,
    ) -> Option<Option<Rc<Container>>> {
        let is_set = |array: &&mut Rc<Container>| array.candidates.iter().any(|one| self.is_set(one));
        if let Some(array) = within.as_mut().filter(is_set).map(Rc::make_mut)
            && !Rc::make_mut(&mut array.names).insert(spelling(&item.bytes()))
        {
            array.candidates.retain(|one| !self.is_set(one));
            array.candidates.first()?;
        }
        Some(within)
    }

    fn whole_ones(&mut self, scalars: &[(ShapeId, ScalarPrefix)]) -> Vec<ShapeId> {
        let is_whole =
            |(shape, prefix): &&(ShapeId, _)| self.scalar(*shape).is_some_and(|one| one.is_whole(prefix));
        scalars.iter().filter(is_whole).map(|(shape, _)| *shape).collect()
    }

    fn scalar(&mut self, shape: ShapeId) -> Option<&mut ScalarMatcher> {
        let Shape::Scalar(id) = self.shapes.all[shape] else { return None };
        Some(&mut self.scalars[id])
    }

    /// The container, once a value that has these shapes has ended in it. `None` if it has none.
    fn after_value(
        &self,
        within: Option<Rc<Container>>,
        shapes: &[ShapeId],
    ) -> Option<Option<Rc<Container>>> {
        if shapes.is_empty() {
            return None;
        }
        Some(within.map(Rc::unwrap_or_clone).map(|mut container| {
            container.count += 1;
            container.candidates.retain_mut(|candidate| {
                let fits = self.shapes.values[candidate.wanted].iter().any(|shape| shapes.contains(shape));
                if let Shape::Array(array) = &self.shapes.all[candidate.shape] {
                    candidate.wanted = array.item(container.count);
                }
                fits
            });
            container.into()
        }))
    }

    fn close(&self, container: &Container, byte: u8) -> Option<Position> {
        let can_close = |candidate: &&Candidate| match (&self.shapes.all[candidate.shape], byte) {
            (Shape::Array(array), b']') => container.count >= array.count.min,
            (Shape::Object(object), b'}') => container.count >= object.count.min && candidate.missing == 0,
            _ => false,
        };
        let whole =
            Vec::from_iter(container.candidates.iter().filter(can_close).map(|candidate| candidate.shape));
        Some((self.after_value(container.outer.clone(), &whole)?, Place::AfterValue))
    }

    fn begin_name(&mut self, object: &Container) -> Option<Place> {
        let matchers =
            slots(self.shapes, object).flat_map(|slot| &slot.shape.unnamed).map(|&(matcher, _)| matcher);
        let matchers =
            Vec::from_iter(BTreeSet::from_iter(matchers).into_iter().map(|id| (id, ScalarPrefix::default())));
        let Name::Open(place) = self.in_name(object, &[], &matchers, b'"')? else { return None };
        Some(place)
    }

    fn in_name(
        &mut self,
        object: &Container,
        text: &[u8],
        matchers: &[(ScalarId, ScalarPrefix)],
        byte: u8,
    ) -> Option<Name> {
        let text = [text, &[byte]].concat();
        if let Some(name) = (byte == b'"').then(|| serde_json::from_slice::<String>(&text).ok()).flatten() {
            return self.after_name(object, serde_json::to_vec(&name).ok()?).map(Name::Whole);
        }
        let longer = |(id, prefix): &(ScalarId, _)| Some((*id, self.scalars[*id].extend(prefix, byte)?));
        let matchers = Vec::from_iter(matchers.iter().filter_map(longer));
        let leads_on = slots(self.shapes, object).any(|slot| {
            let alike = slot.shape.members.range::<[u8], _>((Included(&*text), Unbounded));
            let mut named = alike.take_while(|(spelling, _)| spelling.starts_with(&text));
            named.any(|(spelling, member)| !object.names.contains(spelling) && slot.takes(member))
                || slot.takes_unnamed()
                    && matchers.iter().any(|(id, prefix)| {
                        slot.shape
                            .unnamed
                            .iter()
                            .any(|&(own, value)| own == *id && self.shapes.is_possible(value))
                            && self.leads_to_new_name(&slot, *id, prefix, &text)
                    })
        });
        leads_on.then(|| Name::Open(Place::InName(Rc::new((text, matchers)))))
    }

    /// A pattern may have only a few names, and all of them may be declared or used.
    fn leads_to_new_name(
        &mut self,
        slot: &Slot,
        matcher: ScalarId,
        prefix: &ScalarPrefix,
        text: &[u8],
    ) -> bool {
        let is_free = |text: &[u8]| {
            let from = (Included(text), Unbounded);
            let used = slot.object.names.range::<[u8], _>(from).next();
            let declared = slot.shape.members.range::<[u8], _>(from).next().map(|(spelling, _)| spelling);
            !used.into_iter().chain(declared).any(|taken| taken.starts_with(text))
        };
        if is_free(text) {
            return true;
        }
        let mut to_do = vec![(text.to_vec(), prefix.clone())];
        while let Some((text, prefix)) = to_do.pop() {
            for byte in b' '..=u8::MAX {
                let Some(prefix) = self.scalars[matcher].extend(&prefix, byte) else { continue };
                let text = [&text[..], &[byte]].concat();
                if is_free(&text) {
                    return true;
                }
                to_do.push((text, prefix));
            }
        }
        false
    }

    fn after_name(&mut self, object: &Container, spelling: Vec<u8>) -> Option<Container> {
        let taking = |slot: Slot| {
            let (wanted, is_required) = match slot.shape.members.get(&spelling) {
                Some(member) => slot.takes(member).then_some((member.value, member.is_required))?,
                None => {
                    let mut unnamed = slot.shape.unnamed.iter().filter(|_| slot.takes_unnamed());
                    (unnamed.find(|(matcher, _)| self.scalars[*matcher].takes_whole(&spelling))?.1, false)
                }
            };
            let Candidate { shape, missing, .. } = slot.candidate;
            self.shapes.is_possible(wanted).then(|| Candidate {
                shape,
                wanted,
                missing: missing - usize::from(is_required),
            })
        };
        let slots = slots(self.shapes, object).filter(|_| !object.names.contains(&spelling));
        let candidates = Some(Vec::from_iter(slots.filter_map(taking))).filter(|left| !left.is_empty())?;
        let mut names = BTreeSet::clone(&object.names);
        names.insert(spelling);
        Some(Container { candidates, names: names.into(), outer: object.outer.clone(), ..*object })
    }
}

enum Name {
    Open(Place),
    Whole(Container),
}

/// Where an object's next member would go, in one of the shapes that it may have.
struct Slot<'a> {
    shapes: &'a Shapes,
    shape: &'a ObjectShape,
    object: &'a Container,
    candidate: Candidate,
}

fn slots<'a>(shapes: &'a Shapes, object: &'a Container) -> impl Iterator<Item = Slot<'a>> {
    object.candidates.iter().filter_map(move |&candidate| match &shapes.all[candidate.shape] {
        Shape::Object(shape) => Some(Slot { shapes, shape, object, candidate }),
        _ => None,
    })
}

impl Slot<'_> {
    fn takes(&self, member: &Member) -> bool {
        self.shapes.is_possible(member.value)
            && (member.is_required || self.has_spare_room())
            && (!self.shape.is_ordered || member.place == self.object.count)
    }

    fn takes_unnamed(&self) -> bool {
        let ObjectShape { members, is_ordered, has_others_last, .. } = self.shape;
        let is_too_soon = if self.candidate.missing > 0 {
            *is_ordered || *has_others_last
        } else {
            *has_others_last && self.object.count == 0 && members.values().any(|member| self.takes(member))
        };
        self.has_spare_room() && !is_too_soon
    }

    fn has_spare_room(&self) -> bool {
        self.object.count + self.candidate.missing < self.shape.count.max
    }
}
