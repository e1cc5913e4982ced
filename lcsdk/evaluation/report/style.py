"""The report's style sheet."""

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff;
  max-width: 1020px; margin: 0 auto; padding: 24px 20px 60px; overflow-wrap: anywhere;
  print-color-adjust: exact }
h1 { font-size: 26px; margin: 0 }
h1 ~ h1 { margin-top: 64px; break-before: page }
h2 { font-size: 19px; margin: 32px 0 4px; padding-top: 14px; border-top: 1px solid #dde1e8;
  break-after: avoid }
p { margin: 4px 0 12px }
.note, small { color: #596273 }
.verdict { font-size: 19px; padding: 16px 20px; margin: 18px 0; background: #eef4fb;
  border-left: 5px solid #0072b2 }
.notes { background: #fff7e6; padding: 12px 20px 12px 36px }
.rates { display: grid; gap: 14px; grid-template-columns: repeat(auto-fit, minmax(220px, 1fr)) }
.rates div { padding: 10px 14px; background: #f6f7fa; border-top: 4px solid #d55e00 }
.rates .correct { border-color: #0072b2 }
.rates div * { display: block }
.rates strong { font-size: 32px; line-height: 1.2 }
.scroll { overflow-x: auto; margin-bottom: 16px }
summary { cursor: pointer; color: #0072b2 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: 4px 12px; text-align: right; border-bottom: 1px solid #e6e9ef }
td { white-space: nowrap }
thead th { border-bottom: 2px solid #b9c0cc; vertical-align: bottom; min-width: 3.3em }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
@media (max-width: 600px) { td:first-child { white-space: normal } th, td { padding: 4px 6px } }
.classes table, .operating-points table { width: 100% }
.classes :is(th, td):is(:first-child, :last-child) { text-align: left; white-space: normal;
  overflow-wrap: anywhere; min-width: 9em }
.operating-points tr { display: grid; grid-auto-flow: column; grid-auto-columns: minmax(0, 1fr) }
.operating-points td { border: 0; white-space: normal }
.operating-points th:last-child { display: none }
.operating-points td:last-child { grid-area: 2 / 1 / 3 / 6; padding: 0 0 8px; text-align: left;
  border-bottom: 1px solid #e6e9ef; font: 12px/1.4 ui-monospace, monospace; color: #596273;
  user-select: all }
.matrix { font-size: 13px }
.matrix :is(th, td) { padding: 4px 2px; text-align: center; min-width: 2.2em }
.matrix tbody td { border: 1px solid #e6e9ef }
.matrix tbody th { text-align: right; padding-right: 8px }
.matrix th { font-weight: 500 }
.matrix span { display: inline-block; max-inline-size: 13em; vertical-align: bottom }
.matrix thead span { writing-mode: vertical-rl; rotate: 180deg }
.matrix tr > :last-child { box-shadow: inset 2px 0 #b9c0cc; position: sticky; right: 0;
  background-color: #fff }
.matrix tbody tr:last-child > * { border-top: 2px solid #b9c0cc }
.matrix.small { font-size: 15px }
.matrix.small :is(th, td) { padding: 8px; min-width: 4em }
.matrix.small thead span { writing-mode: initial; rotate: none; max-inline-size: 7em }
figure { margin: 0; break-inside: avoid; min-width: 0 }
.charts { display: grid; gap: 24px; margin: 16px 0;
  grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)) }
.charts figcaption { font-weight: 600 }
svg { width: 100% }
.thumbnails { display: grid; gap: 14px; font-size: 13px; line-height: 1.35;
  grid-template-columns: repeat(auto-fill, minmax(145px, 1fr)) }
.thumbnails img { width: 100%; height: 130px; object-fit: contain; background: #f1f3f7 }
.thumbnails :is(strong, small) { display: block }
.thumbnails :is(strong, small), .matrix span { overflow: hidden; text-overflow: ellipsis;
  white-space: nowrap }
"""
