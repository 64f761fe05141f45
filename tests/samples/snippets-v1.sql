-- A snippet memory in version 1 of the format. Every later version must read it.
PRAGMA application_id = 1802531693;
PRAGMA user_version = 1;
CREATE TABLE snippets (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    digest TEXT NOT NULL UNIQUE,
    language TEXT NOT NULL,
    code TEXT NOT NULL,
    description TEXT NOT NULL,
    tags TEXT NOT NULL,
    function TEXT,
    claim TEXT NOT NULL,
    verdict TEXT NOT NULL,
    created REAL NOT NULL,
    last_used REAL NOT NULL,
    uses INTEGER NOT NULL DEFAULT 0
);
CREATE VIRTUAL TABLE words USING fts5(
    description, function, tags, code, tokenize = 'porter unicode61 remove_diacritics 2'
);
CREATE TABLE vectors (
    snippet INTEGER NOT NULL REFERENCES snippets ON DELETE CASCADE,
    model TEXT NOT NULL,
    vector BLOB NOT NULL,
    PRIMARY KEY (snippet, model)
);
INSERT INTO snippets (id, digest, language, code, description, tags, function, claim, verdict, created, last_used, uses) VALUES (
    1,
    'f12b16de4e1de8203d7175a59da3be6441258a4e5283da485633f2575be9de02',
    'python',
    'import datetime

def parseDay(text):
    return datetime.date.fromisoformat(text)
',
    'Parse a date in ISO form',
    '["time"]',
    'parseDay',
    '{"examples": [[["2024-02-29"], {"$": "date", "v": "2024-02-29"}]], "tests": null, "setup": null, "stdout": null}',
    '{"evidence":[{"kind":"syntax","passed":true,"detail":""},{"kind":"security","passed":true,"detail":""},{"kind":"lint","passed":true,"detail":""},{"kind":"runs","passed":true,"detail":"it runs without error in a sandbox"},{"kind":"examples","passed":true,"detail":"1 of 1 examples pass"}],"findings":[{"rule":"D103","message":"Missing docstring in public function","severity":"info","line":3,"column":5,"file":null,"cell":null,"category":"documentation","fix":null},{"rule":"N802","message":"Function name `parseDay` should be lowercase","severity":"info","line":3,"column":5,"file":null,"cell":null,"category":"style","fix":null}]}',
    1.79831590750753569606e+09,
    1.79831590852345490462e+09,
    1
);
INSERT INTO snippets (id, digest, language, code, description, tags, function, claim, verdict, created, last_used, uses) VALUES (
    2,
    'ab6cb574583446b5ff547b353ae6b2a7e6f0941418d25b7f9d5bd50f6e74604f',
    'sql',
    'CREATE MACRO with_tax(net) AS net * 1.2',
    'Add sales tax to a price',
    '["money"]',
    'with_tax',
    '{"examples": [], "tests": null, "setup": null, "stdout": null}',
    '{"evidence":[{"kind":"syntax","passed":true,"detail":""},{"kind":"security","passed":true,"detail":""},{"kind":"lint","passed":true,"detail":""},{"kind":"runs","passed":true,"detail":"it runs without error in a sandbox"}],"findings":[]}',
    1.79831590851399159428e+09,
    1.79831590851399159428e+09,
    0
);
INSERT INTO words (rowid, description, function, tags, code) VALUES (
    1,
    'parse a date in iso form',
    'parse day parseday',
    'time',
    'import datetime def parse day parseday text return datetime date fromisoformat text'
);
INSERT INTO words (rowid, description, function, tags, code) VALUES (
    2,
    'add sales tax to a price',
    'with tax withtax',
    'money',
    'create macro with tax withtax net as net 1 2'
);
