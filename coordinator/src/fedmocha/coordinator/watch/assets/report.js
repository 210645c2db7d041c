// Shows the data that the report carries.
"use strict";

showSaved(JSON.parse(find("#data").textContent), "Report");
