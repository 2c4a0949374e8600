# Written and labelled by a language model, before either server was run on them.
# A question is offered all the tools of its toolbox. `calls` are the right ones, in any order.
# `after` is an earlier question, the call that answered it and that call's result.
travel:
  tools:
    get_weather:
      description: Get the current weather in a city.
      parameters:
        type: object
        properties: {city: {type: string}, unit: {type: string, enum: [celsius, fahrenheit]}}
        required: [city]
    get_time:
      description: Get the local time in a city.
      parameters: {type: object, properties: {city: {type: string}}, required: [city]}
    convert_currency:
      description: Convert an amount of money between two currencies, given as ISO codes.
      parameters:
        type: object
        properties: {amount: {type: number}, source: {type: string}, target: {type: string}}
        required: [amount, source, target]
    book_hotel:
      description: Book a hotel room.
      parameters:
        type: object
        properties:
          city: {type: string}
          check_in: {type: string, description: A date as YYYY-MM-DD.}
          nights: {type: integer}
          breakfast: {type: boolean}
        required: [city, check_in, nights]
  questions:
    - {ask: "How is the weather in Oslo?", calls: [get_weather: {city: Oslo}]}
    - {ask: "Do I need an umbrella in Dublin right now?", calls: [get_weather: {city: Dublin}]}
    - {ask: "Give me the temperature in Denver, in Fahrenheit.", calls: [get_weather: {city: Denver, unit: fahrenheit}]}
    - {ask: "Wie ist das Wetter in Zürich?", calls: [get_weather: {city: Zürich}]}
    - {ask: "What time is it in Nairobi?", calls: [get_time: {city: Nairobi}]}
    - {ask: "Is it too late to phone someone in Seoul?", calls: [get_time: {city: Seoul}]}
    - {ask: "Convert 250 USD to EUR.", calls: [convert_currency: {amount: 250, source: USD, target: EUR}]}
    - ask: How many Japanese yen is 19.99 British pounds?
      calls: [convert_currency: {amount: 19.99, source: GBP, target: JPY}]
    - ask: Book a hotel in Porto from 2027-03-14 for 3 nights.
      calls: [book_hotel: {city: Porto, check_in: "2027-03-14", nights: 3}]
    - ask: I need a room in Kyoto for two nights from 5 April 2027, with breakfast.
      calls: [book_hotel: {city: Kyoto, check_in: "2027-04-05", nights: 2, breakfast: true}]
    - {ask: "Compare the weather in Rome and Madrid.", calls: [get_weather: {city: Rome}, get_weather: {city: Madrid}]}
    - {ask: "Tell me the time and the weather in Lima.", calls: [get_time: {city: Lima}, get_weather: {city: Lima}]}
    - ask: What time is it in Cairo, Delhi and Perth?
      calls: [get_time: {city: Cairo}, get_time: {city: Delhi}, get_time: {city: Perth}]
    - after: ["How is the weather in Oslo?", get_weather: {city: Oslo}, "It is 3 degrees and raining."]
      ask: And in Bergen?
      calls: [get_weather: {city: Bergen}]
    - after: ["What time is it in Quito?", get_time: {city: Quito}, "It is 09:30."]
      ask: Thanks, that is all.
      calls: []
    - {ask: "Which river runs through Vienna?", calls: []}

files:
  tools:
    read_file:
      description: Read a text file.
      parameters: {type: object, properties: {path: {type: string}}, required: [path]}
    write_file:
      description: Write text to a file, replacing what it held.
      parameters:
        type: object
        properties: {path: {type: string}, content: {type: string}}
        required: [path, content]
    list-directory:
      description: List the entries of a folder.
      parameters: {type: object, properties: {path: {type: string}, recursive: {type: boolean}}, required: [path]}
    move_file:
      description: Move or rename a file.
      parameters:
        type: object
        properties: {source: {type: string}, destination: {type: string}}
        required: [source, destination]
    git_status:
      description: Show which files have uncommitted changes.
      parameters: {type: object, properties: {}}
  questions:
    - {ask: "Show me what is in notes/todo.txt.", calls: [read_file: {path: notes/todo.txt}]}
    - {ask: 'Open the file "Annual Report (final).md".', calls: [read_file: {path: Annual Report (final).md}]}
    - {ask: 'Read C:\logs\new.txt', calls: [read_file: {path: 'C:\logs\new.txt'}]}
    - {ask: "Write the word hello to greeting.txt.", calls: [write_file: {path: greeting.txt, content: hello}]}
    - ask: 'Put exactly this line into main.py: print("hi")'
      calls: [write_file: {path: main.py, content: print("hi")}]
    - ask: 'Save {"debug": true} as config.json.'
      calls: [write_file: {path: config.json, content: '{"debug": true}'}]
    - {ask: "What is in the folder /srv/data?", calls: [list-directory: {path: /srv/data}]}
    - {ask: "List everything under src, with its subfolders.", calls: [list-directory: {path: src, recursive: true}]}
    - {ask: "Rename draft.md to post.md.", calls: [move_file: {source: draft.md, destination: post.md}]}
    - {ask: "Do I have uncommitted changes?", calls: [git_status: {}]}
    - {ask: "Read a.txt and b.txt.", calls: [read_file: {path: a.txt}, read_file: {path: b.txt}]}
    - after: ["What is in the folder logs?", list-directory: {path: logs}, "There is one file, logs/error.log."]
      ask: Read that file.
      calls: [read_file: {path: logs/error.log}]
    - {ask: "What does the abbreviation CSV stand for?", calls: []}
    - {ask: "Hello! How are you?", calls: []}

shop:
  tools:
    search_products:
      description: Search the catalogue.
      parameters:
        type: object
        properties:
          query: {type: string}
          max_price: {anyOf: [type: number, type: "null"]}
          sort: {type: string, enum: [relevance, cheapest, newest]}
        required: [query]
    get_order:
      description: Look up the status of an order.
      parameters: {type: object, properties: {order_id: {type: string}}, required: [order_id]}
    cancel_order:
      description: Cancel an order.
      parameters:
        type: object
        properties: {order_id: {type: string}, reason: {type: string, enum: [too_late, wrong_item, changed_mind]}}
        required: [order_id, reason]
    add_to_cart:
      description: Add items to the cart.
      parameters:
        type: object
        properties: {items: {type: array, items: {$ref: "#/$defs/Item"}}}
        required: [items]
        $defs:
          Item: {type: object, properties: {sku: {type: string}, quantity: {type: integer}}, required: [sku, quantity]}
    set_address:
      description: Set the delivery address.
      parameters:
        type: object
        properties:
          address:
            type: object
            properties: {street: {type: string}, city: {type: string}, postcode: {type: string}}
            required: [street, city, postcode]
        required: [address]
  questions:
    - {ask: "Search for teapots.", calls: [search_products: {query: teapots}]}
    - {ask: "Find headphones under 80 dollars.", calls: [search_products: {query: headphones, max_price: 80}]}
    - {ask: "Show me backpacks, with the cheapest first.", calls: [search_products: {query: backpacks, sort: cheapest}]}
    - {ask: "Where is my order A-1042?", calls: [get_order: {order_id: A-1042}]}
    - {ask: "Has order 77315 been sent?", calls: [get_order: {order_id: "77315"}]}
    - {ask: "Check orders B-7 and B-9.", calls: [get_order: {order_id: B-7}, get_order: {order_id: B-9}]}
    - {ask: "Cancel order C-55. I changed my mind.", calls: [cancel_order: {order_id: C-55, reason: changed_mind}]}
    - ask: I picked the blue one by mistake, not the red one. Please cancel order D-3.
      calls: [cancel_order: {order_id: D-3, reason: wrong_item}]
    - {ask: "Put 2 of MUG-1 in my cart.", calls: [add_to_cart: {items: [{sku: MUG-1, quantity: 2}]}]}
    - ask: In one go, add one PEN-4 and a dozen INK-9 to the cart.
      calls: [add_to_cart: {items: [{sku: PEN-4, quantity: 1}, {sku: INK-9, quantity: 12}]}]
    - ask: Deliver to 12 Mill Lane, Leeds, LS1 4AB.
      calls: [set_address: {address: {street: 12 Mill Lane, city: Leeds, postcode: LS1 4AB}}]
    - ask: My address is 9 Elm Street in Boston, and the postcode is 02108.
      calls: [set_address: {address: {street: 9 Elm Street, city: Boston, postcode: "02108"}}]
    - after: ["Where is order E-8?", get_order: {order_id: E-8}, "It is delayed by three weeks."]
      ask: That is too late. Cancel it.
      calls: [cancel_order: {order_id: E-8, reason: too_late}]
    - {ask: "Please cancel my order.", calls: []}
    - {ask: "Is cotton or wool warmer?", calls: []}

home:
  tools:
    set_light:
      description: Turn the light in a room on or off.
      parameters:
        type: object
        properties:
          room: {type: string, enum: [kitchen, bedroom, hall]}
          lit: {type: boolean}
          brightness: {type: integer, minimum: 0, maximum: 100}
        required: [room, lit]
    set_temperature:
      description: Set the thermostat, in degrees Celsius.
      parameters:
        type: object
        properties: {device: {type: string, enum: [heating, fridge, freezer]}, degrees: {type: number}}
        required: [device, degrees]
    start_timer:
      description: Start a countdown.
      parameters: {type: object, properties: {seconds: {type: integer}, label: {type: string}}, required: [seconds]}
    add_to_list:
      description: Add things to the shopping list.
      parameters: {type: object, properties: {things: {type: array, items: {type: string}}}, required: [things]}
    lock_doors:
      description: Lock every door.
      parameters: {type: object, properties: {}}
  questions:
    - {ask: "Turn on the kitchen light.", calls: [set_light: {room: kitchen, lit: true}]}
    - {ask: "Switch the bedroom light off.", calls: [set_light: {room: bedroom, lit: false}]}
    - {ask: "Light the hall at 30 percent.", calls: [set_light: {room: hall, lit: true, brightness: 30}]}
    - ask: Turn off the lights in the kitchen and in the hall.
      calls: [set_light: {room: kitchen, lit: false}, set_light: {room: hall, lit: false}]
    - {ask: "Set the heating to 20.5 degrees.", calls: [set_temperature: {device: heating, degrees: 20.5}]}
    - {ask: "The freezer should be at minus 18.", calls: [set_temperature: {device: freezer, degrees: -18}]}
    - {ask: "Start a timer for 45 seconds.", calls: [start_timer: {seconds: 45}]}
    - {ask: "Set a five-minute timer called tea.", calls: [start_timer: {seconds: 300, label: tea}]}
    - {ask: "Add eggs, rice and miso to the shopping list.", calls: [add_to_list: {things: [eggs, rice, miso]}]}
    - {ask: "We are out of crème fraîche. Put it on the list.", calls: [add_to_list: {things: [crème fraîche]}]}
    - {ask: "Lock up the house.", calls: [lock_doors: {}]}
    - ask: Lock the doors and set the heating to 16.
      calls: [lock_doors: {}, set_temperature: {device: heating, degrees: 16}]
    - after: ["Set the heating to 19.", set_temperature: {device: heating, degrees: 19}, "The heating is set to 19."]
      ask: Make it two degrees warmer.
      calls: [set_temperature: {device: heating, degrees: 21}]
    - {ask: "Tell me a short joke.", calls: []}
    - {ask: "What is the boiling point of water?", calls: []}
