//! The 32-bit numbers by which a writer's row index refers to files.

use std::collections::HashMap;

use crate::message::FileId;
use crate::row_index::RowLocation;

#[derive(Clone, Copy)]
struct NumberedFile {
    file: FileId,
    /// The position in `file` from which this number's positions count. It is zero, unless the number stood for a
    /// fragment.
    first: u32,
    /// How many locations use the number.
    uses: u64,
}

/// A number is reused once nothing points to it.
#[derive(Default)]
pub struct FileNumbers {
    numbered: Vec<NumberedFile>,
    numbers: HashMap<FileId, u32>,
    free: Vec<u32>,
    /// The last number given out, since rows of one file come together.
    last: u32,
}

impl FileNumbers {
    /// Makes a location, which keeps its file's number in use until it is released.
    pub fn acquire(&mut self, file: FileId, position: u32) -> RowLocation {
        if !self
            .numbered
            .get(self.last as usize)
            .is_some_and(|last| last.file == file && last.first == 0 && last.uses > 0)
        {
            self.last = *self.numbers.entry(file).or_insert_with(|| {
                let number = self.free.pop().unwrap_or(self.numbered.len() as u32);
                let numbered = NumberedFile { file, first: 0, uses: 0 };
                self.numbered.resize(self.numbered.len().max(number as usize + 1), numbered);
                self.numbered[number as usize] = numbered;
                number
            });
        }
        self.numbered[self.last as usize].uses += 1;
        RowLocation { file: self.last, position }
    }

    pub fn locate(&self, location: RowLocation) -> (FileId, u32) {
        let NumberedFile { file, first, .. } = self.numbered[location.file as usize];
        (file, first + location.position)
    }

    pub fn release(&mut self, location: RowLocation) -> (FileId, u32) {
        let numbered = &mut self.numbered[location.file as usize];
        numbered.uses -= 1;
        if numbered.uses == 0 {
            self.numbers.remove(&numbered.file);
            self.free.push(location.file);
        }
        self.locate(location)
    }

    /// Points `location` at another row.
    pub fn repoint(&mut self, location: &mut RowLocation, (file, position): (FileId, u32)) {
        self.release(*location);
        *location = self.acquire(file, position);
    }

    /// Points every location in `fragment` into `file`, where the fragment's rows begin at `first`.
    pub fn coalesced(&mut self, fragment: FileId, (file, first): (FileId, u32)) {
        if let Some(numbered) = self.numbers.remove(&fragment).map(|number| &mut self.numbered[number as usize]) {
            (numbered.file, numbered.first) = (file, first);
        }
    }

    /// For each number, the file that it stands for, if it is in use.
    pub fn files(&self) -> impl Iterator<Item = Option<FileId>> {
        self.numbered.iter().map(|numbered| (numbered.uses > 0).then_some(numbered.file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_in_a_coalesced_file_does_not_count_from_its_fragment() {
        let (mut numbers, fragment, file) = (FileNumbers::default(), FileId::Found(1), FileId::Coalesced(1));
        let in_fragment = numbers.acquire(fragment, 1);
        numbers.coalesced(fragment, (file, 10));
        let in_file = numbers.acquire(file, 12);
        assert_eq!([in_fragment, in_file].map(|location| numbers.locate(location)), [(file, 11), (file, 12)]);
    }
}
