# Rules in Kingfisher's format, for what its own catalog lacks. In each pattern, the one capturing group is the secret.
rules:
  # The catalog does not know a W&B key in a login. The key looks like a commit hash, so its context decides.
  - name: a W&B key
    id: isosweep.wandb-key
    pattern: |
      (?xi)
      (?:
        wandb [\ \t]+ login (?: [\ \t]+ -[^\s;&|]{1,100} | [\ \t]+ https?://[^\s;&|]{1,100} | [\ \t]+ \\\s+ ){0,4}
        | login\( (?: [^()]{0,100}? \b key )?
        | wandb["']?: \s{0,2} \{ [^{}]{0,200}? \b key
        | api\.wandb\.ai \s+ login \s+ \S{1,40} \s+ password
      )
      [\s"'\\=:-]{1,8} (?:local-)?
      ([0-9a-f]{40}) \b
    min_entropy: 0.9
    confidence: medium

  - name: one of isosweep's tokens
    id: isosweep.token
    pattern: |
      (?x)
      \b SWEEP_ (?:AGENT_|OPERATOR_)? TOKEN ["'\\\]\ \t=:,]{1,8}
      ([\w+/-]{16,})
    pattern_requirements:
      min_digits: 1
    min_entropy: 0.9
    confidence: medium

  # The catalog has a rule for each provider, and none for a key whose provider is not named beside it.
  - name: a key
    id: isosweep.named-key
    pattern: |
      (?xi)
      # A name that says that this is a key.
      (?: (?:api|access|auth|kaggle|private|secret) [_-]? key | wandb [\w.-]{0,12}? (?:api|key)
        | bearer | password | secret | token )
      # What may give that name its value: a type, a `value`, a fallback, an option's default, or a second argument.
      (?: \s{0,2}:\s{0,2}str | ["']?\s{1,40}value | ["']\)\s{1,40}or | ["'],[^()]{0,200}?default | ["'],\s{0,40} )?
      # Punctuation, and the bracket in which a formatter wraps a long line.
      (?: [\ \t]{1,40} = )? ["'\\\]\ =:-]{1,8} (?: \(\s{0,40}["'] )?
      (
        (?:[a-z]{2,8}[_-]){0,2} [a-z0-9]{20,}
        | [a-z0-9+/]{40}
        | [0-9a-f]{8} (?:-[0-9a-f]{4}){3} -[0-9a-f]{12}
      )
      (?: ["'\s\\,;&)}=`] | $ )
    pattern_requirements:
      min_digits: 2
    min_entropy: 0.9
    confidence: medium

  # The catalog knows a password only in a URL, and not in one that names a SQLAlchemy driver.
  - name: a password
    id: isosweep.password
    pattern: |
      (?x)
      (?:
        (?i:password|passwd) ["'\\\]\ ]{0,4} [=:] \ {0,2} \\?["']
        | PASSWORD (?:=|:\ )
        | \b [a-z]{3,12} \+ [a-z0-9]{2,16} :// [\w.-]{1,64} :
      )
      ([^\s"'\\$<{(\[@/*%][^\s"'\\$<{(\[@/]{7,100})
      (?: ["'\s\\@] | $ )
    pattern_requirements:
      min_digits: 1
    min_entropy: 2
    confidence: medium

  # In YAML and INI files a password needs no quotes.
  - name: a password
    id: isosweep.unquoted-password
    pattern: |
      (?xi)
      (?:password|passwd) [\ \t]{0,20} [=:] [\ \t]{1,2}
      ([a-z0-9][^\s"'$<{(\[/]{7,100})
      (?: [\ \t]{0,20} (?:[\r\n]|$) | [\ \t]{1,20} [\#;] )
    pattern_requirements:
      min_digits: 1
    min_entropy: 2
    confidence: medium
